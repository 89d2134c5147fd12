"""Each benchmark runs to its end on tiny models. Their figures mean nothing here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parent.parent
# Each one's arguments, and words that it prints near its end. `heads` reads what `fit_heads` wrote.
RUNS = {
    "fit_heads": ("{prompts} {heads} --target {target} --texts 4 --epochs 1", "loss"),
    "gpu": (
        "--target random:micro --draft random:nano --prompt 4 --tokens 3 --requests 2 --repeats 1",
        "random:micro-int4 → random:micro, tokens alone and in a batch: True",
    ),
    "headline": ("{prompts} {legible} {legible} --each 1 --max-tokens 4", "| With the drafter"),
    "heads": ("{prompts} {heads} --count 1 --max-tokens 8", "auto's chains"),
    "launches": ("", "Sampling for 32"),
    "long_context": (
        "{articles} --model {legible} --small {legible} --size 700 --longest 700 --shared 700 "
        "--max-tokens 64 --only curve --only peer --only agents",
        "| this |",
    ),
    "neighbours": (
        "--target {legible} --drafter {legible} --seconds 0.1 --only n=200",
        "| `n=200` |",
    ),
    "never_slower": (
        "{prompts} --pool {pool} --max-tokens 4 --temperature 0 --rewrite {text}",
        "An untrained drafter",
    ),
    "overhead": ("--rounds 3", "A stream beside 200 waiting"),
    "passes": ("--model random:tiny --context 32 --repeats 2", "rolled back"),
    "per_token": ("{text} --pool {pool}", "Text and stops at 8000 tokens"),
    "perplexity": ("{target} {text} --chunks 1", "over 255 tokens"),
    "pins": (
        "{articles} --serve {legible} --pin ngram:2 --each 1 --max-tokens 4 --mixed",
        "The best pin for each job",
    ),
    "repetition": ("--pool {pool} --job mail --max-tokens 4", "| mail |"),
    "restart": ("{wordy} --tokens 600", "The answer is the same"),
    "routing": ("{prompts} --pool {pool} --each 1 --max-tokens 8 --pin near:2", "each step"),
    "sampling": ("--model {target} --each 4", "| Greedy"),
    "scaling": ("--model tiny --drafter tiny --context 40 --threads 4 --steps 1", "| 40 | 3 |"),
    "serving": ("{prompts} --serve {pool} --each 1 --max-tokens 4", "Identical"),
    "soak": ("--requests 200 --clients 4", "Steps that verified drafts"),
    "switching": ("{legible} {target} --repeats 1 --switches 6", "beside a load"),
    "torch_backend": ("--target random:micro --tokens 4 --repeats 1", "8 requests"),
}
# `make test-gpu` runs these on machines that have only torch, Triton and transformers.
ON_A_GPU = ("gpu", "launches", "torch_backend")
ABSENT_THERE = ("fastapi", "gguf", "llguidance", "pydantic", "specrouter.backends.native._core")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    # `fit_heads` reads three of its layers and keeps 4,096 of its tokens.
    target = tiny.model(num_hidden_layers=6, vocab_size=4096, max_position_embeddings=4096)
    tiny.write_pools(folder, target)
    (folder / "pool.toml").write_text('[target]\nmodel = "big"\n\n[[drafters]]\nmodel = "near"\n')
    (folder / "text.py").write_text("".join(f"running_{n} = {n}\n" for n in range(40)))
    prompts = [f"Count to {n}." for n in range(10)] + ["One, two, three. " * 24]
    (folder / "prompts.json").write_text(json.dumps(prompts))
    articles = [
        {"category": "summarization", "turns": [f"Summarize: {n} cats."]} for n in range(99)
    ]
    (folder / "articles.json").write_text(json.dumps(articles))
    # `long_context` times text as it arrives, so each token must have some.
    tiny.save(tiny.model(max_position_embeddings=2048), folder / "legible")
    # `restart` draws its prompt from 20,000 tokens.
    tiny.save(tiny.model(vocab_size=20_000, max_position_embeddings=1024), folder / "wordy")
    names = {"pool": "pool.toml", "text": "text.py", "prompts": "prompts.json", "heads": "heads"}
    names |= {"target": "big", "wordy": "wordy", "legible": "legible", "articles": "articles.json"}
    return {key: folder / name for key, name in names.items()}


def run(module, *arguments, absent=()):
    """As `python -m`, with some packages missing."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent!r}))\n"
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def test_every_benchmark_has_a_run():
    programs = [p.stem for p in ROOT.glob("benchmarks/*.py") if "__main__" in p.read_text("utf-8")]
    assert sorted(programs) == sorted(RUNS)


@pytest.mark.benchmarks
@pytest.mark.parametrize("name", RUNS)
def test_a_benchmark_runs(name, paths):
    arguments, last_words = RUNS[name]
    words = [word.format(**paths) for word in arguments.split()]
    absent = ABSENT_THERE if name in ON_A_GPU else ()
    assert last_words in run(f"benchmarks.{name}", *words, absent=absent)


@pytest.mark.benchmarks
def test_the_gpus_tests_import_with_few_packages():
    arguments = "--collect-only", "--disable-plugin-autoload", "--confcutdir=tests/gpu", "tests/gpu"
    assert "test_passes.py" in run("pytest", *arguments, absent=ABSENT_THERE)

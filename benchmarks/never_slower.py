"""`auto` against speculation off where speculation is hard, and where text can be copied."""

import random
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.race import Race
from benchmarks.workload import by_kind, ratio
from specrouter.engine.options import Options
from specrouter.intake.checks import Prompt, build_request
from specrouter.library import load_pool
from specrouter.models.pool_file import choose_pool
from specrouter.models.sources.safetensors import Safetensors

BATCHES = {1: 6, 4: 3, 16: 2}  # How many of each size.
CASES = [*map(str, BATCHES), "random", "useless"]


def compare(race: Race, label: str, batches: list[list[Prompt]], **settings: Any) -> None:
    off, auto = race.arm("off"), race.arm()
    uncapped = [race.arm(batch_cap=False)] if len(batches[0]) > 1 else []
    for seed, batch in enumerate(batches):
        requests = [build_request(race.pool, prompt, seed=seed, **settings) for prompt in batch]
        race.run([off, auto, *uncapped], requests)
    cap = "".join(ratio(arm.seconds, auto.seconds) for arm in uncapped)
    speed = f"{1000 / off.ms_per_token:.1f}"
    print(
        f"| {label} | {sum(off.tokens)} | {speed} | {ratio(off.seconds, auto.seconds)} | {cap} |",
        flush=True,
    )


def main(
    prompts: Path,
    pool: str = "smollm2",
    case: list[str] = CASES,
    rewrite: Annotated[Path | None, typer.Option(help="A Python file to have rewritten.")] = None,
    rename: Annotated[tuple[str, str], typer.Option(help="In that file.")] = ("running", "active"),
    temperatures: Annotated[list[float] | None, typer.Option("--temperature")] = None,
    instruction_set: str | None = None,
    max_tokens: int = 40,
    seed: int = 1,
) -> None:
    mixed: list[Prompt] = [sample.messages for sample in by_kind(prompts, 6, seed)]
    spec = choose_pool(pool, None, ())
    options = Options(kv_memory=10 << 30, instruction_set=instruction_set)
    print("| Case | Tokens | Off, tokens/s | auto ÷ off | Cap on ÷ off |")
    if rewrite or set(case) - {"useless"}:
        race = Race(load_pool(spec, options))
        for size in (size for size in BATCHES if str(size) in case):
            batches = [mixed[i * size : (i + 1) * size] for i in range(BATCHES[size])]
            for temperature in temperatures or (0, 0.8, 1.5):
                label = f"{size} at once, temperature {temperature}"
                compare(race, label, batches, temperature=temperature, max_tokens=max_tokens)
        if "random" in case:
            rng, size = random.Random(seed), race.pool.source.architecture.vocabulary
            noise: list[list[Prompt]] = [[rng.choices(range(size), k=128)] for _ in range(4)]
            for temperature in (0, 1):
                label = f"Random tokens, temperature {temperature}"
                compare(
                    race,
                    label,
                    noise,
                    temperature=temperature,
                    max_tokens=max_tokens,
                    ignore_eos=True,
                )
        if rewrite:
            _rewrite(race, rewrite.read_text("utf-8"), *rename)
        del race
    if "useless" in case:
        with tempfile.TemporaryDirectory() as folder:
            _write_untrained(Safetensors(spec.drafters[0].model), folder)
            race = Race(load_pool(choose_pool(None, spec.target.model, [folder]), options))
        batches = [[prompt] for prompt in mixed[:6]]
        compare(
            race, "An untrained drafter, no profile", batches, temperature=0, max_tokens=max_tokens
        )


def _rewrite(race: Race, code: str, old: str, new: str) -> None:
    ask = f"```python\n{code}```\n\nRewrite this whole file, renaming `{old}` to `{new}`."
    chat: list[list[Prompt]] = [[[{"role": "user", "content": ask}]]]
    compare(race, "Rewriting a file in the prompt", chat, temperature=0, max_tokens=256)
    label = "The same, with the old file as `prediction`"
    compare(race, label, chat, temperature=0, max_tokens=256, prediction=code)


def _write_untrained(like: Safetensors, folder: str) -> None:
    """A drafter as dear as the real one, that is never right."""
    from transformers import AutoModelForCausalLM

    like.config.tie_word_embeddings = False
    AutoModelForCausalLM.from_config(like.config).save_pretrained(folder)
    like.tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)

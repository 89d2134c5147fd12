"""GGUF files as a source: what they hold, how they are named, and what is said of broken ones."""

import logging
import random
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from specrouter import Options, SetupError, SpecRouter
from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.intake.sampling import sampling_defaults
from specrouter.memo import Memo
from specrouter.models import machine
from specrouter.models.pool_file import ModelSpec, choose_pool, read_pool
from specrouter.models.sources.gguf.source import Gguf
from specrouter.models.sources.gguf.vocabulary import describe_tokenizer
from tests import ggufs, tiny
from tests.backends.logits import CAPACITY, PAGES, TOKENS, error, stock

MESSAGES = [{"role": "user", "content": "Héllo"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One model as mixed K-quants, and as safetensors with the same numbers."""
    folder, model = tmp_path_factory.mktemp("gguf"), tiny.model(**ggufs.WIDE)
    ggufs.write(folder / "m-Q4_K_M.gguf", model, ggufs.mixed)
    tiny.save(model, folder / "whole")
    ggufs.write(folder / "m-Q8_0.gguf", tiny.model(**ggufs.WIDE), lambda _: "Q8_0")
    return folder


def logits_of(pool):
    return pool.models[pool.target].forward([tiny.span(TOKENS, 0, 150, PAGES)])


def llama3_rope():
    model = tiny.family("llama3")
    plain = 500.0 ** (-np.arange(0, 16, 2) / 16)
    divisors = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    return model, {"tensors": {"rope_freqs.weight": (divisors, Type.F32)}}


def scaled(model, **settings):
    prefix = f"{model.config.model_type}.rope.scaling."
    return model, {"metadata": {prefix + key: value for key, value in settings.items()}}


LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
KINDS = {
    "llama3": llama3_rope,
    "linear": lambda: scaled(tiny.model(rope_parameters=dict(LINEAR)), type="linear", factor=2.0),
    "qwen2": lambda: (tiny.model("qwen2"), {}),
    "qwen3": lambda: scaled(
        tiny.family("qwen3"), type="yarn", factor=4.0, original_context_length=128
    ),
    "split": lambda: (tiny.model(), {"split_max_tensors": 12}),
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_gives_the_logits_of_the_model_that_it_was_made_from(tmp_path, kind, backend):
    model, options = KINDS[kind]()
    ggufs.write(tmp_path / "m.gguf", model, **options)
    pool = tiny.pool_of(max(tmp_path.iterdir()), backend=backend)
    assert pool.target == "m"
    assert error(logits_of(pool), stock(model, TOKENS)) < 0.005


def test_on_torch_a_quantised_file_is_widened(files, tmp_path):
    (tmp_path / "p.toml").write_text(
        f'[target]\nmodel = "{files}/m-Q4_K_M.gguf"\ndtype = "float32"'
    )
    pool = open_pool(read_pool(tmp_path / "p.toml"))
    whole = tiny.pool_of(files / "whole", backend="torch")
    assert np.array_equal(logits_of(pool), logits_of(whole))
    usual = tiny.pool_of(files / "m-Q4_K_M.gguf", backend="torch")
    assert usual.models[usual.target].executor.model.dtype == torch.bfloat16


@pytest.mark.parametrize("temperature", [0, 1])
def test_both_formats_share_a_pool_and_no_token_changes(files, temperature):
    pool = tiny.pool_of(files / "m-Q4_K_M.gguf", files / "whole", files / "m-Q8_0.gguf")
    assert pool.promise == "bitwise"
    assert pool.models["m-Q8_0"].placement.spec.quantization == "int6"
    settings = {"max_tokens": 60, "ignore_eos": True, "seed": 3, "temperature": temperature}
    off, *others = tiny.Bench(pool).run(
        *(
            build_request(pool, MESSAGES, speculation=choice, **settings)
            for choice in ("off", {"chain": ["whole", pool.target]}, {"chain": list(pool.models)})
        )
    )
    assert [other.token_ids for other in others] == [off.token_ids] * 2
    assert others[0].metrics.report()["mean_acceptance_length"] > 2


def test_the_template_and_the_end_tokens_are_the_files(files):
    ours, theirs = (tiny.pool_of(files / name) for name in ("m-Q8_0.gguf", "whole"))
    assert ours.tokenizer.encode_chat(MESSAGES) == theirs.tokenizer.encode_chat(MESSAGES)
    assert ours.source.end_tokens == {tiny.END}


def encoder(words, **metadata):
    from tokenizers import Tokenizer

    entries = {f"tokenizer.ggml.{k}": v for k, v in {"tokens": words, **metadata}.items()}
    described = describe_tokenizer(entries)
    inner = Tokenizer.from_str(described["json"])
    return lambda text: [words[i] for i in inner.encode(text).ids], described["ends"]


def test_text_is_cut_as_the_files_pre_tokenizer_says():
    words = ["<｜e▁s｜>", "<|eot_id|>", "<think>", "1", "2", "12", "a", "b", "ab"]
    common = {"model": "gpt2", "merges": ["1 2"], "token_type": [3, 3, 4], "bos_token_id": 0}
    encode, ends = encoder(words, pre="smollm", eos_token_id=0, **common)
    assert encode("12ab<｜e▁s｜><think>") == ["1", "2", "a", "b", "<｜e▁s｜>", "<think>"]
    assert ends == [0, 1]
    assert encoder(words, pre="llama-bpe", **common)[0]("12ab") == ["<｜e▁s｜>", "12", "ab"]


def test_sentencepiece_merges_follow_the_scores():
    words = ["<s>", "▁", "a", "b", "ab", "▁a", "<0x21>"]
    common = {"model": "llama", "token_type": [3], "bos_token_id": 0}
    encode, _ = encoder(words, scores=[0, -9, -9, -9, -1, -2, 0], **common)
    assert encode(" ab!") == ["<s>", "▁", "▁", "ab", "<0x21>"]
    encode, _ = encoder(words, scores=[0, -9, -9, -9, -2, -1, 0], add_bos_token=False, **common)
    assert encode("ab") == ["▁a", "b"]
    assert encoder(words, scores=[-1000] * 7, **common)[0]("ab") == ["<s>", "▁", "ab"]


def test_a_word_used_as_padding_stays_text_and_a_chat_begins_as_the_file_asks(tmp_path):
    metadata = {
        "tokenizer.ggml.padding_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "{{ messages[0].content }}",
    }
    tokenizer = tiny.pool_of(
        ggufs.write(tmp_path / "m.gguf", tiny.model(), None, metadata)
    ).tokenizer
    assert tokenizer.encode_chat([{"role": "user", "content": "!"}]) == [1, 2]
    assert tokenizer.decode([1, 2]) == "!"


def test_a_files_spare_ids_may_be_words_in_another_model_of_the_pool(tmp_path):
    words, model = tiny.tokenizer(), tiny.model(vocab_size=260)
    words.add_tokens(["<new>"])
    draft = ggufs.write(tmp_path / "m.gguf", model)
    assert list(tiny.pool_of(tiny.save(model, tmp_path / "big", words), draft).models) == [
        "m",
        "big",
    ]


def test_a_model_is_taken_where_a_pool_is(files, tmp_path):
    blob = tmp_path / "sha256-ab12"
    blob.write_bytes((files / "m-Q8_0.gguf").read_bytes())
    for given, name in (
        (files / "m-Q8_0.gguf", "m-Q8_0"),
        (blob, blob.name),
        (files / "whole", "whole"),
        ("owner/model@v1", "model"),
        ("owner/repo-GGUF:Q4_K_M", "repo-GGUF-Q4_K_M"),
    ):
        spec = choose_pool(given, None, ["a/b"])
        assert (spec.name, spec.target.model, spec.drafters[0].name) == (name, str(given), "b")
    assert choose_pool("", None, ()).name == "smollm2"
    (files / "pool.toml").write_text('[target]\nmodel = "m-Q8_0.gguf"')
    assert read_pool(files / "pool.toml").target.model == str(files / "m-Q8_0.gguf")


def test_only_a_whole_target_is_quantised_on_request(files):
    with SpecRouter(choose_pool(files / "whole", None, ()), quantization="int8") as router:
        assert [m["quantization"] for m in router.profile()["models"]] == ["int4", "int8"]
    with pytest.raises(SetupError, match="already quantised"):
        SpecRouter(files / "m-Q8_0.gguf", quantization="int4")
    with pytest.raises(SetupError, match="use none, int8, int6, int4"):
        SpecRouter(files / "whole", quantization="q4")


def test_a_drafter_in_q8_0_is_rounded_further_and_keeps_its_profile(files):
    pool = tiny.pool_of(files / "whole", files / "m-Q8_0.gguf", files / "m-Q4_K_M.gguf")
    rounded, kept = (pool.models[name].placement for name in ("m-Q8_0", "m-Q4_K_M"))
    assert (rounded.spec.quantization, kept.spec.quantization) == ("int6", "none")
    assert rounded.fingerprint == f"{rounded.source.fingerprint} none 2 layers"


def test_the_automatic_drafter_is_left_out_where_it_cannot_pay_or_fit(files, monkeypatch):
    assert list(tiny.pool_of(files / "m-Q4_K_M.gguf").models) == ["m-Q4_K_M"]
    roomy = tiny.pool_of(files / "m-Q8_0.gguf")
    copy, target = (model.placement for model in roomy.models.values())
    needed = (256 << 20) + target.held_bytes + 512 * target.kv_bytes
    monkeypatch.setattr(machine, "free_memory", lambda: needed + copy.held_bytes / 2)
    assert list(tiny.pool_of(files / "m-Q8_0.gguf", max_model_len=512).models) == ["m-Q8_0"]


def test_an_automatic_drafter_never_makes_the_targets_weights_compact(tmp_path, monkeypatch):
    path = ggufs.write(tmp_path / "m.gguf", tiny.model(**ggufs.WIDE), lambda _: "IQ1_S")
    spec = choose_pool(str(path), None, ())
    small = ModelSpec("small", str(tiny.save(tiny.model(), tmp_path / "small")), automatic=True)
    spec = replace(spec, drafters=(small,))
    drafter, target = (m.placement for m in open_pool(spec, max_model_len=256).models.values())
    both = sum(p.held_bytes + 256 * p.kv_bytes for p in (drafter, target))
    monkeypatch.setattr(machine, "free_memory", lambda: (256 << 20) + both - 20_000)
    pool = open_pool(spec, max_model_len=256)
    assert [*pool.models] == ["m"] and not pool.models["m"].placement.compact


def test_a_type_that_must_be_widened_is_named_when_it_does_not_fit(tmp_path, monkeypatch):
    path = ggufs.write(tmp_path / "m.gguf", tiny.model(**ggufs.WIDE), lambda _: "IQ3_S")
    monkeypatch.setattr(machine, "free_memory", lambda: (256 << 20) + 3 * path.stat().st_size)
    with pytest.raises(SetupError, match=r"not enough memory.*IQ3_S widened"):
        tiny.pool_of(path, backend="torch")


@pytest.mark.parametrize("dtype", ["IQ1_S", "IQ3_S", "Q4_K"])
def test_a_file_that_fits_in_memory_loads_and_gives_the_same_bits(
    tmp_path, monkeypatch, caplog, dtype
):
    path = ggufs.write(tmp_path / "m.gguf", tiny.model(**ggufs.WIDE), lambda _: dtype)
    roomy = tiny.pool_of(path, max_model_len=256)
    whole = roomy.models["m"].placement
    stored = sum(np.prod(t.shape) * t.bits / 8 for t in whole.source.tensors.values())
    assert not whole.compact

    def loaded_with(weights):
        free = (256 << 20) + weights + 256 * whole.kv_bytes
        monkeypatch.setattr(machine, "free_memory", lambda: free)
        return tiny.pool_of(path, max_model_len=256)

    partly, wholly = loaded_with((stored + whole.held_bytes) / 2), loaded_with(stored + 100)
    assert set() < partly.models["m"].placement.compact < wholly.models["m"].placement.compact
    assert "stay in the file's own blocks" in caplog.text
    held = [
        sum(m.bytes for stack in pool.models["m"].executor.weights.stacks.values() for m in stack)
        for pool in (wholly, partly, roomy)
    ]
    assert held[0] < held[1] < held[2]
    for pool in (partly, wholly):
        assert logits_of(pool).tobytes() == logits_of(roomy).tobytes()
    with pytest.raises(SetupError, match="not enough memory"):
        loaded_with(0.98 * stored)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensors": {"blk.0.ffn_up.scale": (np.ones(2, np.float32), Type.F32)}}, "one number"),
        ({"metadata": {"prism.hadamard.version": 1}}, "Hadamard"),
    ],
)
def test_weights_that_would_be_misread_are_refused(tmp_path, change, cause):
    with pytest.raises(SetupError, match=cause):
        tiny.pool_of(ggufs.write(tmp_path / "m.gguf", tiny.model(), **change))


def test_a_second_start_neither_checks_nor_times_nor_imports_torch(files, tmp_path):
    path, state = tmp_path / "m.gguf", tmp_path / "state"
    path.write_bytes((files / "m-Q8_0.gguf").read_bytes())
    script = (
        "import logging, sys; logging.basicConfig(level='INFO')\n"
        "from specrouter import SpecRouter\n"
        f"router = SpecRouter({str(path)!r}, state_dir={str(state)!r}, backend='native')\n"
        f"print(router.generate({MESSAGES!a}, max_tokens=9, seed=1).token_ids)\n"
        "print('torch' in sys.modules)"
    )
    first, second = (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    for words in ("Checking m", "Measuring latencies"):
        assert (words in first.stderr, words in second.stderr) == (True, False)
    assert first.stdout.splitlines()[0] == second.stdout.splitlines()[0]
    assert machine.accelerators() or second.stdout.endswith("False\n")


def test_what_was_remembered_does_not_outlive_its_file_or_its_own_damage(tmp_path, caplog):
    path, memo = tmp_path / "m.gguf", Memo(tmp_path / "memo")

    def checks():
        caplog.clear()
        with caplog.at_level(logging.INFO, "specrouter"):
            tiny.pool_of(path, memo=memo)
        return "Checking m" in caplog.text

    ggufs.write(path, tiny.model())
    assert [checks(), checks()] == [True, False]
    for kept in memo.folder.iterdir():
        kept.write_text(kept.read_text().replace("true", "false"))
    assert [checks(), checks()] == [True, False]
    ggufs.write(path, tiny.model(seed=1))
    assert checks()
    assert Memo(path / "unwritable").recall("a", 1, lambda: [2]) == [2]


ONES = np.ones((64, 64), np.float32), Type.F32


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "clip"}, {}, "it is a vision projector"),
        ({"general.type": "adapter"}, {}, "it is a LoRA adapter"),
        ({"general.architecture": "rwkv7\n"}, {}, r"its architecture is 'rwkv7\\n'"),
        ({"llama.expert_count": 8}, {}, "'llama' with experts"),
        ({"llama.block_count": None}, {}, "its metadata lacks 'block_count'"),
        ({"llama.block_count": 2**31 - 1}, {}, "too few tensors"),
        ({"llama.attention.head_count": "4"}, {}, "its attention.head_count is '4'"),
        ({"llama.attention.key_length": 2**30}, {}, r"blk.0.attn_q.weight is \[64, 64\]"),
        ({"tokenizer.ggml.pre": "new"}, {}, "its pre-tokenizer 'new' is unknown"),
        ({"split.count": 3}, {}, "one of 3 parts, and 1 are here"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tokenizer.ggml.pre": "default"}, {}, "does not name its pre-tokenizer"),
        ({"llama.rope.freq_base": None}, {}, "its metadata lacks 'rope.freq_base'"),
        ({"llama.block_count": 2}, {}, "it holds 'blk.2."),
        ({}, {"blk.0.new.weight": ONES}, "holds 'blk.0.new.weight'"),
        ({}, {"blk.0.attn_q.weight": (np.ones((64, 64), np.int32), Type.I32)}, "its type I32"),
        ({}, {"blk.0.attn_q.weight": (ONES[0], 99)}, "in the unknown type 99"),
        ({}, {"blk.0.attn_q.weight": (ONES[0] * np.nan, Type.F32)}, "q_proj.weight holds NaN"),
    ],
)
def test_a_file_that_cannot_run_gives_one_line_with_the_cause(tmp_path, metadata, tensors, message):
    path = ggufs.write(tmp_path / "m.gguf", tiny.model(), None, metadata, tensors)
    with pytest.raises(SetupError, match=message) as refusal:
        tiny.pool_of(path)
    assert "\n" not in str(refusal.value)


def test_a_file_that_is_cut_short_missing_or_something_else_says_so(files, tmp_path):
    path, data = tmp_path / "m.gguf", (files / "m-Q8_0.gguf").read_bytes()
    with pytest.raises(SetupError, match="there is no file"):
        tiny.pool_of(path)
    for length in (5, 30, 1000, 6000, len(data) // 2, len(data) - 64):
        path.write_bytes(data[:length])
        with pytest.raises(SetupError, match="is cut short"):
            tiny.pool_of(path)
    for content in (b"", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(SetupError, match="is not a GGUF file"):
            tiny.pool_of(path)
    ggufs.write(tmp_path / "s.gguf", tiny.model(), split_max_tensors=12)
    (tmp_path / "s-00002-of-00003.gguf").unlink()
    with pytest.raises(SetupError, match=r"its part s-00002-of-00003\.gguf is missing"):
        tiny.pool_of(tmp_path / "s-00001-of-00003.gguf")


def test_a_header_with_random_damage_runs_or_is_refused(files, tmp_path):
    """Under `make test-sanitized`, this shows that no size from a file misleads the C++."""
    from specrouter.backends.native.executor import NativeExecutor, open_cpu
    from specrouter.backends.native.support import obstacle

    original, cpu = files / "m-Q4_K_M.gguf", open_cpu(2)[0]
    reader, data, rng = gguf.GGUFReader(original), original.read_bytes(), random.Random(0)
    fields = [f for f in reader.fields.values() if len(f.parts) < 9]
    places = [  # Those of numbers: counts, sizes, types and offsets.
        part.ctypes.data - reader.data.ctypes.data + byte
        for field in (*fields, *(tensor.field for tensor in reader.tensors))
        for part in field.parts
        for byte in range(part.nbytes * (part.itemsize > 1))
    ]
    outcomes = set()
    for _ in range(400):
        damaged = bytearray(data)
        for place in rng.sample(places, rng.randint(1, 2)):
            damaged[place] = rng.choice([0, 1, 2, 8, 12, 14, 128, 255, damaged[place] ^ 1])
        (tmp_path / "m.gguf").write_bytes(damaged)
        try:
            source = Gguf(str(tmp_path / "m.gguf"), Memo())
            if not obstacle(source):
                executor = NativeExecutor.load(source, "none", CAPACITY, cpu)
                outcomes.add(executor.forward([tiny.span(TOKENS, 0, 20, PAGES, 1)]).shape)
        except SetupError:
            outcomes.add("refused")
    assert outcomes == {(1, tiny.VOCABULARY), "refused"}


def test_a_files_sampling_settings_are_the_defaults_if_they_are_valid(tmp_path):
    stored = {"temp": 0.7, "top_k": 20, "top_p": 7.0, "penalty_repeat": 1.05, "sequence": "a;b"}
    metadata = {f"general.sampling.{name}": value for name, value in stored.items()}
    ggufs.write(tmp_path / "model.gguf", tiny.model(), metadata=metadata)
    defaults = sampling_defaults(tiny.pool_of(tmp_path / "model.gguf"), Options())
    assert defaults == {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}

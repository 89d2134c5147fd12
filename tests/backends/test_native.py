import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from specrouter.backends.native import _core
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.backends.native.support import obstacle
from specrouter.models.arrays import NEVER
from specrouter.models.executor import Local, Span
from specrouter.models.sources.safetensors import Safetensors
from tests import tiny
from tests.backends.logits import CAPACITY, PAGES, TOKENS, as_kept, error, every_set, stock


def load(folder, instruction_set, quantization="none", threads=2):
    cpu, _ = open_cpu(threads, instruction_set)
    return NativeExecutor.load(Safetensors(str(folder)), quantization, CAPACITY, cpu)


@every_set
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"num_key_value_heads": 4, "tie_word_embeddings": True},
        {
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
            "head_dim": 80,
            "hidden_size": 224,
            "initializer_range": 0.05,
        },
    ],
    ids=["grouped", "tied", "wide-heads"],
)
def test_logits_agree_with_transformers(tmp_path, instruction_set, dtype, shape):
    tiny.model(**shape).to(dtype).save_pretrained(tmp_path, max_shard_size="200KB")
    logits = load(tmp_path, instruction_set).forward([tiny.span(TOKENS, 0, 150, PAGES)])
    expected = stock(AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS)
    # Keys and values are float16 (11 bits). One instruction set also rounds inputs to 8 bits.
    rounds_inputs = instruction_set == "avx512_bf16" and dtype == torch.bfloat16
    assert error(logits, expected) < (0.05 if rounds_inputs else 0.005)


ODD_SHAPES = {
    "plain": {},
    "wide": {
        "hidden_size": 224,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "intermediate_size": 160,
        "initializer_range": 0.03,
    },
    "single": {
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "initializer_range": 0.1,
    },
}
ODD_PARTS = {  # Each applies to the families that have that setting.
    "plain": {},
    "wide": {
        "head_dim": 80,
        "global_head_dim": 144,
        "linear_num_key_heads": 3,
        "linear_key_head_dim": 48,
        "linear_value_head_dim": 80,
        "num_experts": 37,
        "num_local_experts": 37,
        "n_routed_experts": 37,
        "mamba_n_heads": 4,
        "mamba_head_dim": 80,
        "ssm_state_size": 48,
        "num_experts_per_tok": 7,
        "sliding_window": 33,
        "norm_topk_prob": False,
    },
    "single": {
        "mamba_n_heads": 12,
        "linear_num_key_heads": 6,
        "num_experts_per_tok": 1,
        "sliding_window": 2,
    },
}


@pytest.mark.parametrize("shape", ODD_SHAPES)
@pytest.mark.parametrize("name", tiny.NATIVE_FAMILIES)
def test_each_family_agrees_with_transformers_and_keeps_its_bits(tmp_path, name, shape):
    parts = {
        key: value for key, value in ODD_PARTS[shape].items() if tiny.FAMILIES[name][1].get(key)
    }
    tiny.family(name, **ODD_SHAPES[shape] | parts).half().save_pretrained(
        tmp_path, max_shard_size="100KB"
    )
    assert obstacle(Safetensors(str(tmp_path))) is None
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    rounded, unrounded = as_kept(model, TOKENS), stock(model, TOKENS)
    for instruction_set in _core.instruction_sets():
        executor = load(tmp_path, instruction_set)
        logits = executor.forward([tiny.span(TOKENS, 0, 150, PAGES)])
        # At a near-tie, rounding sends a row to another expert.
        assert error(logits, rounded, 0.95 if "moe" in name else 1) < 0.005
        if not name.endswith(("moe", "qwen3_5")):
            assert error(logits, unrounded) < 0.005
        singly = [executor.forward([tiny.span(TOKENS, p, p + 1, PAGES)]) for p in range(150)]
        assert np.concatenate(singly).tobytes() == logits.tobytes()


@pytest.fixture(scope="module")
def real():
    checkpoint = Safetensors("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "The lighthouse stood on a rock two miles from the shore, and its keeper rowed out "
    tokens = checkpoint.tokenizer.encode(text + "every Monday with bread, oil and the week's news.")
    return (
        checkpoint,
        tokens,
        stock(AutoModelForCausalLM.from_pretrained(checkpoint.folder), tokens),
    )


@every_set
def test_the_real_135m_agrees_with_transformers(real, instruction_set):
    checkpoint, tokens, expected = real
    logits = load(checkpoint.folder, instruction_set).forward(
        [tiny.span(tokens, 0, len(tokens), PAGES)]
    )
    assert error(logits, expected) < (0.05 if instruction_set == "avx512_bf16" else 0.01)
    chosen = np.take_along_axis(expected, logits.argmax(axis=1)[:, None], axis=1)[:, 0]
    assert (expected.max(axis=1) - chosen).max() < 0.05  # Only a near-tie may flip.


@every_set
# Rounding costs each of 13 products about 0.8% in int8, and those errors add in quadrature.
@pytest.mark.parametrize(
    ("quantization", "most"), [("int8", 0.008 * 13**0.5), ("int6", 0.07), ("int4", 0.25)]
)
def test_quantised_logits_stay_close(tmp_path, instruction_set, quantization, most):
    model = tiny.model(initializer_range=0.03)
    model.save_pretrained(tmp_path)
    logits = load(tmp_path, instruction_set, quantization).forward(
        [tiny.span(TOKENS, 0, 150, PAGES)]
    )
    assert most / 10 < error(logits, stock(model, TOKENS)) < most


@every_set
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16", "int8", "int6", "int4"])
def test_a_row_has_the_same_bits_in_any_company(tmp_path, instruction_set, stored):
    tiny.model().to(getattr(torch, stored if "float" in stored else "bfloat16")).save_pretrained(
        tmp_path
    )
    quantization = stored if "int" in stored else "none"
    executors = {n: load(tmp_path, instruction_set, quantization, n) for n in (1, 2, 5)}
    alone = np.concatenate(
        [executors[1].forward([tiny.span(TOKENS, p, p + 1, PAGES)]) for p in range(150)]
    )

    @settings(max_examples=12)
    @given(st.sampled_from(list(executors)), st.sets(st.integers(1, 149), max_size=8), st.randoms())
    def check(threads, cuts, rng):
        pages, ends = rng.sample(range(20), 10), [*sorted(cuts), 150]
        for start, end in zip([0, *ends], ends, strict=False):
            wanted = rng.randint(0, end - start)
            mates = [
                tiny.span(TOKENS[::-1], 0, rng.randint(1, 30), [p, p + 1], 0) for p in (20, 22)
            ]
            span = tiny.span(TOKENS, start, end, pages, wanted)
            logits = executors[threads].forward([*mates[: rng.randint(0, 1)], span, mates[1]])
            assert logits.tobytes() == alone[end - wanted : end].tobytes()

    check()


@every_set
def test_a_page_spoilt_by_another_model_does_not_reach_later_rows(
    folder, tmp_path, instruction_set
):
    executor, broken = load(folder / "big", instruction_set), tiny.model()
    expected = executor.forward([tiny.span(TOKENS, 0, 5, PAGES)])
    broken.model.embed_tokens.weight.data[:] = torch.nan
    broken.save_pretrained(tmp_path)
    spoiler = NativeExecutor(load(tmp_path, instruction_set).weights, executor.stores)
    assert np.isnan(spoiler.forward([tiny.span(TOKENS, 0, 16, PAGES)])).all()
    assert np.array_equal(executor.forward([tiny.span(TOKENS, 0, 5, PAGES)]), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": [tiny.VOCABULARY]}, "vocabulary"),
        ({"tokens": [-1]}, "vocabulary"),
        ({"positions": [16]}, "past its pages"),
        ({"positions": [-1]}, "past its pages"),
        ({"positions": []}, "one position"),
        ({"slots": [32 * 16]}, "slot is outside"),
        ({"pages": [32]}, "page is outside"),
        ({"fork": 32}, "page is outside"),
        ({"wanted": 2}, "more rows"),
        ({"wanted": -1}, "more rows"),
    ],
)
def test_indices_from_python_are_checked(folder, change, cause):
    with pytest.raises(ValueError, match=cause):
        load(folder / "big", None).forward([Span([1], [0], [0], [0], 1)._replace(**change)])


@pytest.mark.parametrize(
    ("local", "cause"),
    [
        (Local([0, 32]), "local page is outside"),
        (Local([0, -2]), "local page is outside"),
        (Local([0, 1], fork=32), "local page is outside"),
        (Local([0]), "past its local pages"),
        (Local([0, 1], state=4), "state is outside"),
        (Local([0, 1], into=4, until=16), "state is outside"),
        (Local([0, 1], state=0, base=21), "starts before its state"),
        (Local([0, 1], base=16), "starts before its state"),
        (Local([0, 1], into=0, until=32), "must end within"),
        (Local([0, 1], state=0, into=0, until=16), "into another place"),
    ],
)
def test_a_recurrent_models_indices_are_checked(tmp_path, local, cause):
    tiny.family("qwen3_5").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, None).forward([tiny.span(TOKENS, 20, 21, PAGES)._replace(local=local)])


@every_set
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"num_key_value_heads": 4},
        {"kind": "mistral", "sliding_window": 9},
        {"kind": "qwen3_5_text", **tiny.FAMILIES["qwen3_5"][1]},
    ],
)
def test_a_fork_has_the_bits_of_the_same_row_in_a_sequence(tmp_path, instruction_set, shape):
    tiny.model(**shape).save_pretrained(tmp_path)
    executor, places = load(tmp_path, instruction_set), [127, 128, 129, 131]
    alone = [executor.forward([tiny.span([*TOKENS[:p], 7], 0, p + 1, PAGES, 1)]) for p in places]
    trunk = executor.forward([tiny.span(TOKENS, 0, 132, PAGES, 1)])
    forks = [
        Span([7], [p], [(20 + i) * 16 + p % 16], [*PAGES[: p // 16], 20 + i], 1, PAGES[p // 16])
        for i, p in enumerate(places)
    ]
    logits = executor.forward([tiny.span(TOKENS, 126, 132, PAGES, 1), *forks])
    assert logits.tobytes() == np.concatenate([trunk, *alone]).tobytes()


@every_set
def test_a_short_reach_sees_the_first_page_and_the_latest_positions(tmp_path, instruction_set):
    tiny.model(num_hidden_layers=1).save_pretrained(tmp_path)
    executor = load(tmp_path, instruction_set)

    def last_row(changed=None):
        tokens = [(token + (place == changed)) % 258 for place, token in enumerate(TOKENS)]
        return executor.forward([tiny.span(tokens, 0, 150, PAGES, 1)._replace(reach=32)]).tobytes()

    assert [last_row(place) != last_row() for place in (15, 16, 111, 112, 148)] == [1, 0, 0, 1, 1]


@every_set
def test_a_span_with_a_text_is_scored_on_its_own_and_the_frequent_tokens(tmp_path, instruction_set):
    tiny.save(tiny.family("gemma4"), tmp_path)
    executor, span = load(tmp_path, instruction_set, "int6"), tiny.span(TOKENS, 0, 9, PAGES, 1)
    executor.frequent = 64
    texts = [], [1, 2, 3, 4, 200], [1, 2, 3, 4], [1, 2, 3, 200]
    whole, with_rare, common, foreign = executor.forward(
        [span._replace(text=text) for text in texts]
    )
    assert (whole > NEVER).all()
    assert (foreign == whole).all()
    assert (common == np.where(np.arange(len(whole)) < 64, whole, NEVER)).all()
    assert (with_rare[:64] == whole[:64]).all()
    assert (with_rare[200], with_rare[100], with_rare[257]) == (whole[200], NEVER, NEVER)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_pages_and_states_carry_a_text_to_another_executor(tmp_path, name):
    tiny.save(tiny.family(name), tmp_path)
    first, second = load(tmp_path, None), load(tmp_path, None)
    first.forward([tiny.span(TOKENS, 0, 40, PAGES)._replace(local=Local(PAGES, into=1, until=32))])
    moved = PAGES[::-1]
    for kind in ("global_", "local"):
        for source, copy in zip(PAGES[:3], moved, strict=False):
            getattr(second.stores, kind).write(copy, getattr(first.stores, kind).read(source))
    second.stores.states.write(3, memoryview(first.stores.states.read(1)))

    def next_row(executor, pages, state):
        local = Local(pages, state=state, base=32)
        return executor.forward([tiny.span(TOKENS, 40, 41, pages)._replace(local=local)]).tobytes()

    assert next_row(second, moved, 3) == next_row(first, PAGES, 1) != next_row(second, PAGES, 1)


def test_a_page_that_is_read_or_written_is_checked(folder):
    store = load(folder / "big", None).stores.global_
    page = store.read(31)
    assert len(page) == store.page_bytes
    for index in (-1, 32):
        with pytest.raises(ValueError, match="outside"):
            store.read(index)
        with pytest.raises(ValueError, match="outside"):
            store.write(index, page)
    with pytest.raises(ValueError, match="size of a page"):
        store.write(0, page[1:])


@pytest.mark.parametrize("threads", [1, 3])
def test_a_host_that_flushes_denormals_changes_no_bits(tmp_path, threads):
    model = tiny.model().half()
    model.model.embed_tokens.weight.data *= 1e-4  # To below float16's normal numbers.
    model.save_pretrained(tmp_path)

    def results():
        executor = load(tmp_path, "portable", threads=threads)
        table = executor.weights.whole("model.embed_tokens")
        logits = executor.forward([tiny.span(TOKENS, 0, 150, PAGES)])
        return logits.tobytes(), table.rows(TOKENS).tobytes()

    expected = results()
    try:
        assert torch.set_flush_denormal(True)
        assert results() == expected
        assert np.float32(1e-30) * np.float32(1e-10) == 0  # The host still has its own mode.
    finally:
        torch.set_flush_denormal(False)

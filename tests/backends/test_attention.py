"""Native attention at contexts of several chunks, and with each type of KV."""

import numpy as np
import pytest

from specrouter import SpecRouter
from specrouter.backends.native import _core
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.errors import SetupError
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.sources.safetensors import Safetensors
from tests import tiny
from tests.backends.logits import error, every_set, stock

LENGTH = 800  # Three chunks and a part.
TOKENS = np.random.default_rng(1).integers(tiny.VOCABULARY, size=LENGTH).tolist()
PAGES = np.random.default_rng(2).permutation(LENGTH // PAGE_SIZE).tolist()
SHAPES = {
    "grouped": {
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 80,
    },
    "ungrouped": {"num_key_value_heads": 4},
    "window": {"kind": "mistral", "sliding_window": 300},
}
every_type = pytest.mark.parametrize("kv_dtype", ["auto", "int8"])


@pytest.fixture(scope="module", params=SHAPES)
def saved(request, tmp_path_factory):
    shape = {"max_position_embeddings": LENGTH, "initializer_range": 0.1}
    model, folder = tiny.model(**shape | SHAPES[request.param]), tmp_path_factory.mktemp("long")
    model.save_pretrained(folder)
    return Safetensors(str(folder)), stock(model, TOKENS)


def load(source, instruction_set, kv_dtype, threads=2):
    cpu, _ = open_cpu(threads, instruction_set)
    return NativeExecutor.load(source, "none", Capacity(256, 256, 0), cpu, kv_dtype)


@every_set
@pytest.mark.parametrize(("kv_dtype", "most"), [("auto", 0.001), ("int8", 0.03)])
def test_a_long_context_agrees_with_transformers(saved, instruction_set, kv_dtype, most):
    source, expected = saved
    if kv_dtype == "int8" and instruction_set in ("avx2", "avx512_bw"):
        most *= 1.5  # Without VNNI, sums have 16 bits, so queries are rounded half as finely.
    logits = load(source, instruction_set, kv_dtype).forward([tiny.span(TOKENS, 0, LENGTH, PAGES)])
    assert most / 10 < error(logits, expected) < most


@every_set
@every_type
def test_a_row_has_the_same_bits_with_any_threads_and_tiles(saved, instruction_set, kv_dtype):
    whole = load(saved[0], instruction_set, kv_dtype, 1).forward(
        [tiny.span(TOKENS, 0, LENGTH, PAGES)]
    )
    ends = [250, 255, 256, 257, 259, 510, 515, 570, 760, 761, 763, 766, 770, 783, LENGTH]
    for threads in (2, 5):
        executor = load(saved[0], instruction_set, kv_dtype, threads)
        spans = [tiny.span(TOKENS, *each, PAGES) for each in zip([0, *ends], ends, strict=False)]
        pieces = np.concatenate([executor.forward([span]) for span in spans])
        assert pieces.tobytes() == whole.tobytes()


@every_set
@every_type
def test_a_row_has_the_same_bits_beside_requests_that_share_its_prefix(
    saved, instruction_set, kv_dtype
):
    executor, rng = load(saved[0], instruction_set, kv_dtype), np.random.default_rng(3)
    executor.forward([tiny.span(TOKENS, 0, LENGTH, PAGES, 0)])
    free, spans = iter(range(len(PAGES), 256)), []
    # The pages that each shares, its length and its rows. Some part ways at a chunk's very edge.
    for shared, end, rows in [
        *[(48, 790, 1), (48, 775, 4), (47, 790, 2), (32, 520, 1), (32, 770, 20)],
        *[(31, 520, 3), (16, 260, 1), (17, 530, 1), (1, 270, 2), (0, 40, 1), (48, 769, 1)],
    ]:
        start = shared * PAGE_SIZE
        tokens = TOKENS[:start] + rng.integers(tiny.VOCABULARY, size=end - start).tolist()
        pages = PAGES[:shared] + [next(free) for _ in range(start, end, PAGE_SIZE)]
        executor.forward([tiny.span(tokens, start, end, pages, 0)])
        spans.append(tiny.span(tokens, end - rows, end, pages))
    alone = [executor.forward([span]) for span in spans]
    for size in (2, 4, 7, len(spans)):
        chosen = rng.permutation(len(spans))[:size]
        together = executor.forward([spans[index] for index in chosen])
        assert together.tobytes() == np.concatenate([alone[index] for index in chosen]).tobytes()


@every_set
def test_no_sum_overflows_when_keys_values_and_weights_are_all_alike(tmp_path, instruction_set):
    model = tiny.model(max_position_embeddings=LENGTH, num_hidden_layers=1)
    model.model.embed_tokens.weight.data[:] = 1
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data[:] = 1
    for matrix in (attention.q_proj, attention.k_proj):
        matrix.weight.data[:] = 1e-4
    model.save_pretrained(tmp_path)
    for kv_dtype in ("auto", "int8"):
        executor = load(Safetensors(str(tmp_path)), instruction_set, kv_dtype)
        logits = executor.forward([tiny.span(TOKENS, 0, LENGTH, PAGES)])
        assert error(logits, stock(model, TOKENS)) < 0.001


@every_type
@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_pages_take_the_memory_that_was_planned(tmp_path, name, kv_dtype):
    pool = tiny.pool_of(tiny.save(tiny.family(name), tmp_path), kv_dtype=kv_dtype)
    model = pool.models[pool.target]
    stores, placement = model.executor.stores, model.placement
    kv_type = _core.KvType.int8 if kv_dtype == "int8" else _core.KvType.int16
    spare = _core.kv_head_bytes(kv_type, placement.unbounded[-1].head_dim)
    assert stores.global_.page_bytes - spare == placement.memory_bytes(Capacity(1, 0, 0))
    assert stores.local.page_bytes - spare == placement.memory_bytes(Capacity(0, 1, 0))


def test_eight_bits_hold_more_tokens_and_every_chain_gives_the_same_answer(folder, tmp_path):
    options = {"target": folder / "big", "kv_memory": 1 << 20, "state_dir": tmp_path}
    with SpecRouter(**options) as router:
        pages = router.pool.pages
    with SpecRouter(**options, drafts=[folder / "near"], kv_dtype="int8") as router:
        chain = [*router.pool.models][-2:]
        plain, drafted = (
            router.generate(
                TOKENS[:40], max_tokens=40, seed=0, ignore_eos=True, speculation=speculation
            )
            for speculation in ("off", {"chain": chain, "lengths": [3]})
        )
        assert plain.token_ids == drafted.token_ids
    with SpecRouter(**options, kv_dtype="int8") as router:
        assert router.pool.pages > 1.5 * pages


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_dtype": "int8", "backend": "torch"}, "needs the native back end, but .* on torch"),
        ({"kv_dtype": "fp8"}, "use auto, int8"),
    ],
)
def test_a_kv_type_that_cannot_be_had_is_refused(folder, options, cause):
    with pytest.raises(SetupError, match=cause):
        SpecRouter(target=folder / "big", **options)

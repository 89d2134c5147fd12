"""GGUF's types in the native executor."""

from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter.backends.native import _core
from specrouter.backends.native.codebooks import load_codebook
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.memo import Memo
from specrouter.models.sources.gguf.source import Gguf
from specrouter.models.sources.source import FLOATS
from tests import ggufs, tiny
from tests.backends.logits import CAPACITY, PAGES, TOKENS, error, every_set, stock

TYPES = list(_core.PACKED_BITS)
every_type = pytest.mark.parametrize("dtype", TYPES)


def matrix(cpu, rows, dtype, **storage):
    load_codebook(dtype)
    return _core.Matrix(cpu, [rows], dtype, [], **storage)


@every_set
@every_type
def test_packed_weights_equal_the_gguf_packages_exactly(instruction_set, dtype):
    """Any bytes at all, so that scales are also subnormal, infinite and NaN."""
    kind = Type[dtype]
    shape = gguf.quant_shape_to_byte_shape((77, 768), kind)
    rows = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    packed = matrix(open_cpu(2, instruction_set)[0], rows, dtype)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, kind)
    np.testing.assert_array_equal(np.float32([packed.row(i) for i in range(77)]), expected)


@every_set
@pytest.mark.parametrize("dtype", [each for each in TYPES if each not in FLOATS])
@pytest.mark.parametrize("usual", [None, 0xFF, 0x80, 0x7F, 0x00])
def test_a_product_is_exact_even_at_the_extremes(instruction_set, dtype, usual):
    """The inputs need no rounding. With one `usual` byte, 16-bit sums are at their fullest."""
    rng, kind = np.random.default_rng(0), Type[dtype]
    size, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(4000, length), dtype=np.uint8)
    if usual is not None:
        blocks[rng.random(blocks.shape) < 0.7 + 0.3 * rng.random((4000, 1))] = usual
    with np.errstate(all="ignore"):
        finite = (abs(gguf.dequantize(blocks, kind)) < 1e30).all(axis=1)  # Even when summed.
    rows = np.resize(blocks[finite], (37, 512 // size * length))
    inputs = rng.integers(-127, 128, size=(35, 512))
    inputs[:, ::32], inputs[0], inputs[1] = 127, 127, -127
    weights = gguf.dequantize(rows, kind).astype(float)
    product = matrix(open_cpu(2, instruction_set)[0], rows, dtype).product(inputs.ravel().tolist())
    errors = np.reshape(product, (35, 37)) - inputs @ weights.T
    assert (abs(errors) <= 2e-6 * abs(inputs) @ abs(weights).T).all()


@pytest.fixture(scope="module", params=[*TYPES[1:], "mixed"])
def typed(request, tmp_path_factory):
    model, dtype = tiny.model(**ggufs.WIDE), request.param
    types = ggufs.mixed if dtype == "mixed" else lambda _: dtype
    path = ggufs.write(tmp_path_factory.mktemp("typed") / "m.gguf", model, types)
    exact = stock(model, TOKENS[:70])
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given: rounded(*given))
    return Gguf(str(path), Memo()), exact, error(stock(model, TOKENS[:70]), exact)


def rounded(inputs):
    """To bytes, with one scale for 256, as the coarsest formats take them."""
    spans = inputs.reshape(-1, 256)
    scales = spans.abs().amax(1, keepdim=True) / 127
    return ((spans / scales).round() * scales).reshape(inputs.shape)


@every_set
def test_each_type_agrees_with_transformers_and_keeps_its_bits(typed, instruction_set):
    source, expected, cost_of_rounding = typed
    executor = NativeExecutor.load(source, "none", CAPACITY, open_cpu(2, instruction_set)[0])
    logits = executor.forward([tiny.span(TOKENS, 0, 70, PAGES)])
    assert error(logits, expected) < 1.5 * cost_of_rounding
    ends = np.cumsum([0, 1, 2, 3, 4, 5, 6, 7, 9, 33]).tolist()
    parts = [executor.forward([tiny.span(TOKENS, a, b, PAGES)]) for a, b in pairwise(ends)]
    assert np.concatenate(parts).tobytes() == logits.tobytes()


@every_type
def test_a_copy_of_any_type_is_that_of_its_widened_weights(dtype):
    cpu, rows = open_cpu(2)[0], ggufs.random_rows(dtype, 40, 512)
    wide = np.float32(gguf.dequantize(rows, Type[dtype])).view(np.uint8)
    packed, other = (
        each.quantise(_core.Format.int4)
        for each in (matrix(cpu, rows, dtype), matrix(cpu, wide, "F32"))
    )
    assert [packed.row(i) for i in range(40)] == [other.row(i) for i in range(40)]


@every_type
def test_a_matrix_takes_the_bits_that_memory_is_planned_by(dtype):
    packed = matrix(open_cpu(1)[0], ggufs.random_rows(dtype, 64, 512), dtype)
    assert 8 * packed.bytes == 64 * 512 * _core.PACKED_BITS[dtype]


@every_set
@pytest.mark.parametrize("dtype", [each for each in TYPES if each not in FLOATS])
def test_a_compact_matrix_is_as_small_as_its_file_and_gives_the_same_bits(instruction_set, dtype):
    cpu, rows = open_cpu(2, instruction_set)[0], ggufs.random_rows(dtype, 77, 768)
    compact, packed = (matrix(cpu, rows, dtype, compact=each) for each in (True, False))
    inputs = np.random.default_rng(0).normal(size=40 * 768).tolist()
    assert compact.product(inputs) == packed.product(inputs)
    assert compact.rows([0, 76]).tobytes() == packed.rows([0, 76]).tobytes()
    copies = [each.quantise(_core.Format.int4).rows([0, 1, 76]) for each in (compact, packed)]
    assert copies[0].tobytes() == copies[1].tobytes()
    assert matrix(cpu, rows[:64], dtype, compact=True).bytes == rows[:64].size


@every_set
@pytest.mark.parametrize("dtype", ["F16", "Q8_0", "NVFP4"])
def test_each_output_is_multiplied_by_its_scale(instruction_set, dtype):
    cpu, rows = open_cpu(2, instruction_set)[0], ggufs.random_rows(dtype, 37, 256)
    scales, inputs = np.float32(np.linspace(-2, 3, 37)), np.linspace(-1, 1, 256).tolist()
    plain, scaled = matrix(cpu, rows, dtype), matrix(cpu, rows, dtype, scales=scales.tolist())
    copies = (each.quantise(_core.Format.int4) for each in (plain, scaled))
    for without, having in ((plain, scaled), copies):
        assert having.product(inputs) == (np.float32(without.product(inputs)) * scales).tolist()
        assert having.row(36) == (np.float32(without.row(36)) * 3).tolist()


@settings(max_examples=300)
@given(
    st.sampled_from([*TYPES, "Q8_K"]),
    st.lists(st.integers(0, 40), min_size=1, max_size=3),
    st.sampled_from([0, 1, 2, 64, 128, *(gguf.GGML_QUANT_SIZES[Type[t]][1] for t in TYPES)]),
    st.integers(1, 9),
    st.integers(-2, 130),
)
def test_a_matrix_of_any_size_is_whole_or_refused(dtype, heights, unit, count, output):
    load_codebook(dtype)
    parts = [np.ones((height, unit * count), np.uint8) for height in heights]
    try:
        weights = _core.Matrix(open_cpu(1)[0], parts, dtype, []).row(output)
    except ValueError:
        return
    assert 0 <= output < sum(heights)
    assert weights and len(weights) % 32 == 0

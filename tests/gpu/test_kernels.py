"""Products and attention on their own. Whole passes cover the other kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import specrouter
from specrouter.backends.batch import Form, Terms, batches_of
from specrouter.backends.transformers.attention import attend_in_turn
from specrouter.backends.triton.gguf_blocks import read_levels
from specrouter.backends.triton.kernels import attention, product
from specrouter.backends.triton.launch import Scratch
from specrouter.backends.triton.matrix import Matrix, Planes, planes_of, quantise
from specrouter.backends.triton.support import PACKED_BITS
from specrouter.models.placement import QUANTISED_BYTES
from tests import tiny
from tests.gpu.executors import DEVICE, GPU

OUTPUTS, WIDTH = 40, 512  # A part of a block, and two splits.


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


def matrix_of(kind):
    """With its weights in float32, from a reader that is not ours where there is one."""
    if kind == "whole":
        weights = random(OUTPUTS, WIDTH, dtype=torch.float16)
        return Matrix(Planes(weights), None, OUTPUTS, WIDTH, 0), weights.float()
    if kind in PACKED_BITS:
        gguf = pytest.importorskip("gguf")
        from tests.ggufs import random_rows

        rows = random_rows(kind, OUTPUTS, WIDTH)
        weights = torch.tensor(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])).to(DEVICE)
        levels = read_levels(kind, torch.tensor(rows, device=DEVICE))
        torch.testing.assert_close(levels.widened(), weights, rtol=0, atol=1e-7)
    else:
        levels = quantise(whole := random(OUTPUTS, WIDTH), int(kind[3:]))
        weights = levels.widened()
        assert (weights - whole).std() < 1.6 * 2**-levels.bits
    return Matrix(planes_of(levels), None, OUTPUTS, WIDTH, levels.bits), weights


def times(matrix, inputs):
    out = torch.empty(product.split_shape([matrix], inputs), device=DEVICE)
    product.multiply(out, [matrix], inputs, product.tile_for(len(inputs), product.TILES))
    assert len(out) == 2
    return out.sum(0)[:, :OUTPUTS]


@pytest.mark.parametrize("kind", ["whole", *QUANTISED_BYTES, *PACKED_BITS])
def test_a_product_matches_torch_and_a_rows_bits_are_its_own(kind):
    (matrix, weights), inputs = matrix_of(kind), random(20, WIDTH, dtype=torch.float16)
    together, expected = times(matrix, inputs), inputs.float() @ weights.T
    assert (together - expected).std() < 1e-3 * expected.std()
    assert torch.equal(times(matrix, inputs[17:18].clone()), together[17:18])

    size = sum(plane.nbytes for plane in matrix.planes if plane is not None) / weights.numel()
    assert size == QUANTISED_BYTES.get(kind, PACKED_BITS.get(kind, 16) / 8)


def test_a_quantised_table_gives_its_rows():
    matrix, weights = matrix_of("int6")
    out, tokens = torch.empty(3, WIDTH, device=DEVICE), torch.tensor([39, 0, 7], device=DEVICE)
    product.look_up(out, matrix, tokens, 2.0)
    assert torch.equal(out, 2 * weights[tokens])


@pytest.mark.parametrize(
    ("length", "window", "reach", "extras"),
    [(1100, 0, 0, False), (1100, 0, 70, False), (200, 70, 0, False), (70, 0, 0, True)],
    ids=["beyond its lanes", "reach", "window", "cap and sinks"],
)
def test_attention_matches_torch_and_a_rows_bits_are_its_own(
    monkeypatch, length, window, reach, extras
):
    """The rows cross the ends of a step, of a tile and of those attended to at once."""
    monkeypatch.setattr(attention, "_ROWS", 10)
    monkeypatch.setattr(attention, "_TILES", 1)
    pages, tokens = np.random.default_rng(0).permutation(70).tolist(), [0] * length
    queries, stored = random(16, 3, 24), random(1, 70 * 16, 24 + 16).flip(1)
    terms = Terms(0.3, window, *((2.0, random(3)) if extras else ()))

    def attended(start, end, kernel=True):
        span = tiny.span(tokens, start, end, pages)._replace(reach=reach)
        [batch] = batches_of([span], Form(13, [0]), DEVICE)
        asked = queries[start - length :][: end - start].clone()
        if kernel:
            return attention.attend(Scratch(DEVICE), asked, stored, batch, terms)
        return attend_in_turn(asked.transpose(0, 1), stored, batch, terms).flatten(1)

    together = attended(length - 16, length)
    torch.testing.assert_close(together, attended(length - 16, length, False), rtol=0, atol=1e-4)
    assert torch.equal(attended(length - 14, length - 13), together[2:3])


@pytest.mark.skipif(not GPU, reason="the offsets need 9 GB of a GPU's memory")
def test_attention_reaches_slots_beyond_32_bits():
    stored = torch.empty((2, 2**23 + 16, 256), dtype=torch.float16, device=DEVICE)
    stored[:, -16:] = values = random(2, 16, 256, dtype=torch.float16)
    [batch] = batches_of([tiny.span([0], 0, 1, [2**19])], Form(1, [0]), DEVICE)
    queries = random(1, 2, 128, dtype=torch.float16)
    mixed = attention.attend(Scratch(DEVICE), queries, stored, batch, Terms(0.1, 0))
    assert torch.equal(mixed.view(2, 128), values[:, 0, 128:])


@pytest.mark.builds
def test_every_kernel_compiles_for_real_gpus_within_their_shared_memory():
    """Triton's compiler needs no GPU, but cannot share a process with its interpreter."""
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = list(map(json.loads, done.stdout.splitlines()))
    sources = Path(specrouter.__file__).parent.rglob("*.py")
    declared = sum(path.read_text(encoding="utf-8").count("\n@kernel(") for path in sources)
    for capability, most in {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}.items():
        compiled = [line for line in lines if line["sm"] == capability]
        assert len({line["kernel"] for line in compiled}) == declared
        assert max(line["shared"] for line in compiled) <= most

"""Compiles, for GPUs that need not be here, the kernels that real passes would launch.

It prints a line of JSON for each. `--all` takes every launch, more shapes and more quantised types.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from specrouter.backends.batch import Form, Terms, batches_of
from specrouter.backends.triton.gguf_blocks import _BYTES, read_levels
from specrouter.backends.triton.kernels import attention, product, stream
from specrouter.backends.triton.launch import Kernel, Scratch
from specrouter.backends.triton.matrix import Matrix, Planes, planes_of
from specrouter.sampling.fused import launches
from specrouter.sampling.fused.lines import Line, Table
from tests import tiny
from tests.gpu import executors

CAPABILITIES = (80, 89, 90)
CPU = torch.device("cpu")
SPANS = [
    tiny.span(list(range(20)), 19, 20, [0, 1]),
    tiny.span(list(range(20)), 19, 20, [0, 2])._replace(fork=1),
]
# Shared memory depends on tiles and on the sizes of heads, and not on a model's width.
_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
_WIDE = {"hidden_size": 256, "intermediate_size": 256}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts": 128, "num_experts_per_tok": 8}


def a_pass(name, dtype="bfloat16", **changes):
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.family(name, **_WIDE | changes)
        executors.load(tiny.save(model, Path(folder)), dtype, device=CPU).forward(SPANS)


def a_product(dtype, tile, inputs=torch.bfloat16):
    if dtype:
        weights, size = 256 if dtype.endswith("_K") else 32, _BYTES[dtype]
        levels = read_levels(dtype, torch.zeros((64, 4096 // weights * size), dtype=torch.uint8))
        matrix = Matrix(planes_of(levels), None, 64, 4096, levels.bits)
    else:
        matrix = Matrix(Planes(torch.zeros((64, 4096), dtype=inputs)), None, 64, 4096, 0)
    product.multiply(torch.zeros(4, 1, 64), [matrix], torch.zeros((1, 4096), dtype=inputs), tile)


def an_attention(dim, dtype=torch.bfloat16, terms=Terms(0.1, 0)):  # noqa: B008
    [batch] = batches_of(SPANS, Form(1, [0]), CPU)
    queries, stored = (torch.zeros(s, dtype=dtype) for s in ((2, 8, dim), (2, 64, 2 * dim)))
    attention.attend(Scratch(CPU), queries, stored, batch, terms)


def a_sampling(vocabulary):
    table, logits = Table(vocabulary), torch.zeros(1, vocabulary)
    table.lines.append(Line(0, 5, top_k=3, edited=1, temperature=1, top_p=0.5))
    launches.choose(table, logits)
    launches.measure([(logits[0], logits[0], 1.0)])


def usual():
    """Every kernel, and the greatest needs of the two that need much shared memory."""
    hybrid = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    a_pass("qwen3_5_moe", **_HEADS | _EXPERTS | hybrid)
    a_product(None, product.TILES[-1])
    a_product("Q5_K", product.TILES[0])
    an_attention(128)
    a_sampling(128256)


def others():
    a_pass("gemma4", head_dim=256, global_head_dim=512)
    a_pass("gemma4_moe", "float16")
    for name in ("llama3", "mistral3"):
        a_pass(name, "float32")
    for tile in product.TILES:
        a_product(None, tile, torch.float32)
        for dtype in (None, "Q4_0", "Q5_0", "Q8_0", "Q2_K", "Q4_K", "Q5_K", "Q6_K"):
            a_product(dtype, tile)
    for dim in (64, 96, 128, 256):
        an_attention(dim, torch.float32)
        an_attention(dim, torch.float16, Terms(0.1, 128, 50.0, torch.zeros(8)))
    a_sampling(262144)
    widest, gains = torch.zeros(8, 1, 8192), torch.zeros(1, 8192)
    stream.join(widest[0], [widest], stream.Joint(1e-6, [gains], gains), gains, widest[0].half())


def compiled(run, capabilities=CAPABILITIES, every=True):
    """Triton takes each launch's own arguments, and specialises on them as it would on a GPU."""
    launched, found = [], set()
    with patch.object(Kernel, "launch", lambda *call: launched.append(call)):
        run()
    if not every:  # The last of each kind.
        kinds = ("BITS", "TILE", "KEY_DIM", "GATED")
        launched = {(call[0], *map(call[3].get, kinds)): call for call in launched}.values()
    for capability in capabilities:
        card = SimpleNamespace(
            get_current_device=lambda capability=capability: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(card)
        for kernel, grid, arguments, named in launched:
            made = kernel.jit.warmup(*arguments, grid=grid, **named)
            if made.hash not in found:
                found.add(made.hash)
                yield kernel.name, capability, named, made


if __name__ == "__main__":
    every = "--all" in sys.argv
    for run in (usual, others)[: 1 + every]:
        for name, capability, _, made in compiled(run, every=every):
            shared = made.metadata.shared
            print(json.dumps({"kernel": name, "sm": capability, "shared": shared}), flush=True)

"""Compiles the attention kernel for some GPUs, and prints the shared memory that each needs."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from specrouter.backends.transformers import kernel
from specrouter.backends.transformers.attention import Terms
from specrouter.backends.transformers.batch import Batch, Shape, pack

for capability, dtype, dim, tile, terms in (
    (90, torch.bfloat16, 128, 4, Terms(0.1, 0, 0.0, None)),
    (89, torch.float16, 128, 16, Terms(0.1, 0, 0.0, None)),
    (80, torch.bfloat16, 256, 16, Terms(0.1, 4096, 50.0, torch.zeros(8))),
):
    shape = Shape(1, 1, 0, tile)
    queries, keys = torch.zeros(8, 1, dim, dtype=dtype), torch.zeros(2, 16, dim, dtype=dtype)
    given = kernel.arguments(queries, keys, keys, queries, Batch(pack([], shape, 0), shape), terms)
    constants = {name: value for name, value in given.items() if name.isupper()}
    types = {
        name: "constexpr" if name in constants else mangle_type(v) for name, v in given.items()
    }
    # As at a launch, pointers and strides are known to be aligned. That turns pipelining on.
    aligned = ["queries", "keys", "values", "out", "head_stride", "slot_stride"]
    hints = {(list(given).index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = triton.compiler.ASTSource(kernel.paged, types, constants, hints)
    print(triton.compile(source, target=GPUTarget("cuda", capability, 32)).metadata.shared)

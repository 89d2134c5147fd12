"""Triton executors of tiny models, without the checks that a pool makes at load."""

import torch

from specrouter.backends.graphs import cuda_recorder
from specrouter.backends.triton.executor import TritonExecutor
from specrouter.backends.triton.support import PACKED_BITS
from specrouter.memo import Memo
from specrouter.models.arrays import to_host
from specrouter.models.executor import Capacity
from specrouter.models.placement import Placement
from specrouter.models.pool_file import ModelSpec
from specrouter.models.sources.known import open_source

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")


def recorder():
    """On the CPU a "graph" runs its pass again, on the batch object that it was recorded with."""
    return cuda_recorder(DEVICE) if GPU else lambda run: run


def load(path, dtype="float32", quantization="none", device=DEVICE):
    spec = ModelSpec("m", str(path), quantization, "triton", dtype=dtype)
    source = open_source(str(path), Memo())
    placement = Placement(spec, source, {str(device): 1.0}, packed_bits=PACKED_BITS)
    executor = TritonExecutor.load(placement, Capacity(12, 12, 2))
    memory = executor.memory
    kept = [*memory.global_.layers.values(), *memory.local.layers.values()]
    for tensor in (*kept, *(part for state in memory._states.values() for part in state)):
        tensor.fill_(torch.nan)  # What was never written must never be read.
    return executor


def logits(executor, *spans):
    return to_host([executor.forward(spans)])[0]

"""The Triton executor: our own kernels, within graphs, as far as each proves itself at load."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from specrouter.backends import load_checks
from specrouter.backends.batch import Form, batches_of
from specrouter.backends.graphs import Graphs, Recorder
from specrouter.backends.kv_store import KvMemory
from specrouter.backends.triton.assembly import assemble
from specrouter.backends.triton.kernels.attention import tile_of
from specrouter.backends.triton.launch import on
from specrouter.backends.triton.weights import Weights
from specrouter.errors import first_line
from specrouter.models.executor import Array, Capacity, Span
from specrouter.models.placement import Placement

log = logging.getLogger(__name__)

_MOST_ROWS = 2048  # Computed together. In an 8B model each takes 0.2 MB of working memory.


class TritonExecutor:
    backend = "triton"

    def __init__(self, placement: Placement, weights: Weights, memory: KvMemory) -> None:
        self.device = placement.device
        self.promise = "up to rounding"  # Until `check_and_capture` has seen otherwise.
        self.weights = weights
        self.memory = memory
        self.model = assemble(weights, memory, placement.layers)
        self.graphs: Graphs | None = None
        self.placement = placement
        tile = tile_of(placement.mixers, weights.dtype)
        spares = memory.spares(bool(placement.limits))
        self._form = Form(tile, spares, bool(placement.recurrent))

    @classmethod
    def load(cls, placement: Placement, capacity: Capacity) -> Self:
        spec, device = placement.spec, torch.device(placement.device)
        weights = Weights(placement.source, spec.quantization, getattr(torch, spec.dtype), device)
        return cls(placement, weights, KvMemory(capacity))

    def derive(self, placement: Placement) -> "TritonExecutor":
        """A drafter made from this model, which uses its KV memory and any weights that it can."""
        parent = self.weights
        weights = replace(
            parent, quantization=placement.spec.quantization, packed=dict(parent.packed)
        )
        return TritonExecutor(placement, weights, self.memory)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Array:
        with on(self.weights.device):
            hidden = self.graphs.forward(spans) if self.graphs else None
            if hidden is None:
                batches = (batches_of(g, self._form, self.weights.device) for g in _grouped(spans))
                hidden = torch.cat(list(map(self.model.hidden, batches)))
            return self.model.logits(hidden)

    def check_and_capture(self, record: Recorder | None) -> None:
        """Finds what it can promise on this device, and then moves to graphs if they keep its bits.
        That compiles every kernel, and writes to the first KV pages."""
        name, tiles = self.placement.spec.name, self.model.tiles
        if not (steady := self._is_steady()):
            self.model.tiles = tiles[-1:]
            if steady := self._is_steady():
                log.warning("%s is slower than it might be: its bits need one size of tile", name)
            else:
                log.warning("%s is exact only up to rounding: its bits depend on its batch", name)
                self.model.tiles = tiles
        self.promise = "bitwise" if steady else "up to rounding"
        if record:
            try:
                self._try_graphs(record)
            except Exception as error:
                log.warning("%s runs without CUDA graphs: %s", name, first_line(error))
                self.graphs = None

    @torch.inference_mode()
    def record(self, record: Recorder) -> None:
        device, context = self.weights.device, self.placement.source.architecture.context
        with on(device):
            self.graphs = Graphs(self.model.hidden, record, device, context, self._form)

    def _is_steady(self) -> bool:
        whole = load_checks.whole_logits(self.forward, self.placement.source)
        if not np.isfinite(whole).all():
            raise ValueError("its logits are not finite")
        return np.array_equal(self._in_pieces(), whole)

    def _try_graphs(self, record: Recorder) -> None:
        expected = self._in_pieces()
        self.record(record)
        exact, found = self.promise == "bitwise", self._in_pieces()
        near = load_checks.agree(found, expected, self.placement.spec.dtype)
        if not (np.array_equal(found, expected) if exact else near):
            raise ValueError("the logits differ")

    def _in_pieces(self) -> Array:
        return load_checks.pieced_logits(self.forward, self.placement.source, self._form.lines)


def _grouped(spans: Sequence[Span]) -> list[list[Span]]:
    groups, rows = [list[Span]()], 0
    for span in spans:
        if rows and rows + len(span.tokens) > _MOST_ROWS:
            groups, rows = [*groups, []], 0
        groups[-1].append(span)
        rows += len(span.tokens)
    return groups

"""A head's arithmetic on the native kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from specrouter.backends.heads.states import States
from specrouter.backends.native import _core
from specrouter.backends.native.assembly import make_ropes, make_stores
from specrouter.backends.native.executor import NativeExecutor, frequent_of
from specrouter.backends.native.parts import PARTS
from specrouter.backends.native.weights import Weights
from specrouter.models.arrays import NEVER
from specrouter.models.executor import PAGE_SIZE, Array, Capacity, Span
from specrouter.models.heads.head import EMBEDDING, OUTPUT
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.part import Part
from specrouter.models.placement import HeadPlacement


class NativePieces:
    def __init__(
        self, placement: HeadPlacement, capacity: Capacity, target: NativeExecutor
    ) -> None:
        head, theirs, quantization = placement.source, target.weights, placement.spec.quantization
        shape, self._target_shape = head.architecture, theirs.source.architecture
        self._weights = Weights(head, quantization, theirs.cpu)
        precision = theirs.quantization if quantization == "none" else quantization
        self._borrowed = Weights(theirs.source, precision, theirs.cpu, theirs)
        self._table = (self._weights if head.has(EMBEDDING) else theirs).whole(EMBEDDING)
        self._parts: dict[tuple[int, int], Any] = {
            (layer, id(part)): PARTS[type(part)](part, tensors, self._weights, layer)
            for layer, part, tensors in head.lowered_parts()
        }
        self.scratch_pages = range(capacity.pages, capacity.pages + head.scratch_pages)
        own = Capacity(self.scratch_pages.stop, self.scratch_pages.stop, 0)
        stores = make_stores(shape, own, placement.kv_dtype) if head.has_kv else target.stores
        self._core = _core.Piecewise(
            theirs.cpu,
            stores,
            make_ropes(shape),
            shape.norm_epsilon,
            head.earliest,
            head.lead,
            head.sees_ahead,
        )
        self._tensor = cache(head.floats)
        stored = np.zeros((capacity.pages * PAGE_SIZE, head.state_width), np.uint16)
        self.states = States(head.taps, head.has_kv, stored)

    def tensor(self, name: str) -> Array:
        return self._tensor(name)

    def embed(self, tokens: list[int]) -> Array:
        return self._table.rows(tokens) * self._target_shape.embedding_scale

    def multiply(self, module: str, rows: Array) -> Array:
        return self._core.multiply(self._weights.matrix(module), rows, [], 0, NEVER)

    def score(self, module: str, rows: Array, texts: Sequence[Sequence[int]]) -> Array:
        if self._weights.has(module):
            matrix = self._weights.matrix(module)
        else:
            matrix = self._borrowed.matrix(EMBEDDING if self._target_shape.tied else OUTPUT)
        frequent = frequent_of(self._target_shape.vocabulary)
        return self._core.multiply(matrix, rows, texts, frequent, NEVER)

    def part(self, layer: int, part: Part, rows: Array, spans: Sequence[Span]) -> Array:
        built = self._parts[layer, id(part)]
        if isinstance(part, Attention):
            return self._core.attend(built, rows, spans)
        return self._core.feed(built, rows)

"""A ragged batch as index tensors, which reach the device in one copy."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from specrouter.models.executor import PAGE_SIZE, Span


class Shape(NamedTuple):
    """The sizes of a batch's tensors. A graph is captured for one shape."""

    rows: int
    wanted: int
    copies: int  # Slots that forks copy.
    tile: int  # The most rows of one span that the kernel attends to together.


def exact_shape(spans: Sequence[Span], tile: int) -> Shape:
    return Shape(
        sum(len(span.tokens) for span in spans),
        sum(span.wanted for span in spans),
        sum(span.slots[0] % PAGE_SIZE for span in spans if span.fork >= 0),
        tile,
    )


def views(spans: Sequence[Span], spares: Sequence[int]) -> list[Sequence[Span]]:
    """The spans and, if there is a spare slot for them too, the same rows in the near pages."""
    return [spans, *([_near(span, spare) for span in spans] for spare in spares[1:])]


def _near(span: Span, spare: int) -> Span:
    if not span.near:
        return span
    pages = span.near.pages
    places = [(pages[p // PAGE_SIZE], p % PAGE_SIZE) for p in span.positions]
    slots = [spare if page < 0 else page * PAGE_SIZE + offset for page, offset in places]
    return span._replace(slots=slots, pages=pages, fork=span.near.fork)


def pack(spans: Sequence[Span], shape: Shape, spare: int) -> torch.Tensor:
    """The fields of `Batch`, end to end. Padding writes to the slot `spare`, and is in no tile."""
    tokens, positions, slots, wanted, copied, copies, tiles, tables = (
        list[int]() for _ in range(8)
    )
    for span in spans:
        first, end = len(tokens), len(tokens) + len(span.tokens)
        tokens += span.tokens
        positions += span.positions
        slots += span.slots
        wanted += range(end - span.wanted, end)
        if span.fork >= 0:
            page, offset = divmod(span.slots[0], PAGE_SIZE)
            copied += range(span.fork * PAGE_SIZE, span.fork * PAGE_SIZE + offset)
            copies += range(page * PAGE_SIZE, page * PAGE_SIZE + offset)
        for row in range(first, end, shape.tile):
            tiles += (row, min(shape.tile, end - row), len(tables))
        tables += span.pages[: max(span.positions) // PAGE_SIZE + 1]
    fields = (tokens, positions, slots, wanted, copied, copies, tiles)
    padding = (0, 0, spare, 0, spare, spare, 0)
    for field, size, filler in zip(fields, _sizes(shape), padding, strict=True):
        field += [filler] * (size - len(field))
    return torch.from_numpy(np.concatenate([np.array(f, np.int64) for f in (*fields, tables)]))


def packed_size(shape: Shape, context: int) -> int:
    """The most that `pack` can return."""
    return sum(_sizes(shape)) + shape.rows * -(-context // PAGE_SIZE)


def _sizes(shape: Shape) -> tuple[int, ...]:
    return (*[shape.rows] * 3, shape.wanted, shape.copies, shape.copies, 3 * shape.rows)


class Batch:
    """Views of a packed tensor. The spans lie end to end, as a single row of tokens."""

    def __init__(self, packed: torch.Tensor, shape: Shape, spans: Sequence[Span] = ()) -> None:
        self.shape = shape
        self.spans = spans  # Not known to a graph, whose batch is whatever was last packed.
        self.views: dict[object, object] = {}  # What one layer worked out, for the later ones.
        self._elsewhere: dict[torch.device, Self] = {}
        self._view(packed)

    def on(self, device: torch.device) -> Self:
        """For the layers of a model that is spread over several devices."""
        if device == self._packed.device:
            return self
        if device not in self._elsewhere:
            moved = self._elsewhere[device] = copy.copy(self)
            moved.views = {}
            moved._view(self._packed.to(device))
        return self._elsewhere[device]

    def _view(self, packed: torch.Tensor) -> None:
        sizes = _sizes(self.shape)
        self._packed = packed
        parts = torch.split(packed, [*sizes, len(packed) - sum(sizes)])
        self.tokens, self.positions, self.slots, self.wanted, self.copied, self.copies = parts[:6]
        # A tile is its first row, its number of rows, and where its page table starts in `tables`.
        self.tiles, self.tables = parts[6:]

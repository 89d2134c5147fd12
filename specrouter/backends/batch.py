"""A ragged batch as index tensors, which reach the device in one copy."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch

from specrouter.models.executor import PAGE_SIZE, Local, Span

# A tile is its first row, its number of rows, where its page table starts, and its reach.
TILE_FIELDS = 4
# A line is a whole span: a tile's first three fields, then `Local`'s state, base, into and until.
LINE_FIELDS = 7


class Form(NamedTuple):
    """What all the batches of one model have in common."""

    tile: int  # The most rows of one span that the kernel attends to together.
    # The slot that rows with no page write to: in the global pages, and in any local ones.
    spares: Sequence[int]
    lines: bool = False  # Whether a kernel reads recurrent states.


class Shape(NamedTuple):
    """The sizes of a batch's tensors. A graph is captured for one shape."""

    rows: int
    wanted: int
    copies: int  # Slots that forks copy.
    tile: int  # As in `Form`.
    tiles: int
    lines: int
    longest: int  # No row has a later position.


class Terms(NamedTuple):
    """How a layer weighs positions."""

    scale: float
    window: int  # The positions that a row sees, or 0 for all.
    cap: float = 0.0  # Scores become cap × tanh(score / cap), unless this is 0.
    sinks: torch.Tensor | None = None  # For each head, a score that takes weight and adds no value.


def exact_shape(spans: Sequence[Span], form: Form) -> Shape:
    return Shape(
        sum(len(span.tokens) for span in spans),
        sum(span.wanted for span in spans),
        sum(span.slots[0] % PAGE_SIZE for span in spans if span.fork >= 0),
        form.tile,
        sum(-(-len(span.tokens) // form.tile) for span in spans),
        len(spans) * form.lines,
        max(max(span.positions) for span in spans),
    )


def views(spans: Sequence[Span], form: Form) -> list[Sequence[Span]]:
    """The spans and, if there is a spare slot for them too, the same rows in the local pages."""
    return [spans, *([_local(span, spare) for span in spans] for spare in form.spares[1:])]


def _local(span: Span, spare: int) -> Span:
    if not span.local:
        return span
    pages = span.local.pages
    places = [(pages[p // PAGE_SIZE], p % PAGE_SIZE) for p in span.positions]
    slots = [spare if page < 0 else page * PAGE_SIZE + offset for page, offset in places]
    return span._replace(slots=slots, pages=pages, fork=span.local.fork)


def pack(spans: Sequence[Span], shape: Shape, spare: int) -> torch.Tensor:
    """The fields of `Batch`, end to end. Padding writes to the slot `spare`, and is in no tile."""
    tokens, positions, slots, wanted, copied, copies, tiles, lines, tables = (
        list[int]() for _ in range(9)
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
            tiles += (row, min(shape.tile, end - row), len(tables), span.reach)
        if shape.lines:
            local = span.local or Local(span.pages)
            lines += (first, end - first, len(tables))
            lines += (local.state, local.base, local.into, local.until)
        tables += span.pages[: max(span.positions) // PAGE_SIZE + 1]
    counts = [len(tokens), len(tiles) // TILE_FIELDS]
    fields = (counts, tokens, positions, slots, wanted, copied, copies, tiles, lines)
    padding = (0, 0, 0, spare, 0, spare, spare, 0, 0)
    for field, size, filler in zip(fields, _sizes(shape), padding, strict=True):
        field += [filler] * (size - len(field))
    return torch.from_numpy(np.fromiter(chain(*fields, tables), np.int64))


def packed_size(shape: Shape) -> int:
    """The most that `pack` can return."""
    return sum(_sizes(shape)) + shape.rows * (shape.longest // PAGE_SIZE + 1)


def staged(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy to a GPU may wait for the work before it, unless it is from pinned memory."""
    return host.pin_memory() if device.type == "cuda" else host


def upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    return staged(host, device).to(device, non_blocking=device.type == "cuda")


def _sizes(shape: Shape) -> tuple[int, ...]:
    records = TILE_FIELDS * shape.tiles, LINE_FIELDS * shape.lines
    return (2, *[shape.rows] * 3, shape.wanted, shape.copies, shape.copies, *records)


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
        self.counts = parts[0]  # Of the rows, and of the tiles, that are not padding.
        self.tokens, self.positions, self.slots, self.wanted, self.copied, self.copies = parts[1:7]
        self.tiles, self.lines, self.tables = parts[7:]


def batches_of(spans: Sequence[Span], form: Form, device: torch.device) -> list[Batch]:
    """One for each of `views`, with no padding."""
    shape = exact_shape(spans, form)
    return [
        Batch(upload(pack(view, shape, spare), device), shape, view)
        for view, spare in zip(views(spans, form), form.spares, strict=True)
    ]

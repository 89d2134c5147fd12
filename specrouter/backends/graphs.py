"""CUDA graphs: a pass is recorded once for each of a few shapes, and replayed with no Python."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from specrouter.backends.batch import (
    Batch,
    Form,
    Shape,
    exact_shape,
    pack,
    packed_size,
    staged,
    views,
)
from specrouter.models.executor import PAGE_SIZE, Span

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # Rows. A larger pass is not bound by its launches.

Pass = Callable[[], torch.Tensor]
Recorder = Callable[[Pass], Pass]


def cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share their working memory, so one's output lasts until the next is replayed."""
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(run: Pass) -> Pass:
        with torch.cuda.device(device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()  # Kernels compile, and libraries take their workspaces, outside the graph.
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=memory, stream=stream):
                    result = run()
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    return record


class Graphs:
    def __init__(
        self,
        run: Callable[[Sequence[Batch]], torch.Tensor],
        record: Recorder,
        device: torch.device,
        context: int,
        form: Form,
        most_rows: int = BUCKETS[-1],
    ) -> None:
        """`run` gives something for each wanted row."""
        self._form = form
        shapes = [
            Shape(rows, rows, copies, form.tile, rows, rows * form.lines, context - 1)
            for rows in BUCKETS
            if rows <= most_rows
            for copies in (0, rows * PAGE_SIZE)
        ]
        size = packed_size(shapes[-1])
        self._packed = [torch.zeros(size, dtype=torch.long, device=device) for _ in form.spares]
        self._batches = {
            shape: [Batch(buffer, shape) for buffer in self._packed] for shape in shapes
        }
        self._replays: dict[Shape, Pass] = {}
        for shape in reversed(shapes):  # The largest first, whose memory the others reuse.
            self._fill([], shape)
            self._replays[shape] = record(partial(run, self._batches[shape]))

    def forward(self, spans: Sequence[Span]) -> torch.Tensor | None:
        """None if no graph is large enough. The next replay overwrites the result."""
        need = exact_shape(spans, self._form)
        for shape in self._batches:
            if shape.rows >= need.rows and shape.copies >= need.copies:
                self._fill(spans, shape)
                return self._replays[shape]()[: need.wanted]
        return None

    def _fill(self, spans: Sequence[Span], shape: Shape) -> None:
        form = self._form
        for view, spare, into in zip(views(spans, form), form.spares, self._packed, strict=True):
            packed = staged(pack(view, shape, spare), into.device)
            into[: len(packed)].copy_(packed, non_blocking=True)

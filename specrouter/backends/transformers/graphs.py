"""CUDA graphs: a pass is recorded once for each of a few shapes, and replayed with no Python."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from specrouter.backends.transformers.batch import (
    Batch,
    Shape,
    exact_shape,
    pack,
    packed_size,
    views,
)
from specrouter.models.executor import PAGE_SIZE, Span

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)  # Rows. A larger pass is not bound by its launches.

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
                    logits = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay

    return record


class Graphs:
    def __init__(
        self,
        run: Callable[[Sequence[Batch]], torch.Tensor],
        record: Recorder,
        device: torch.device,
        context: int,
        spares: Sequence[int],
        tile: int,
        most_rows: int,
    ) -> None:
        self._spares = spares
        self._shapes = [
            Shape(rows, rows, copies, tile)
            for rows in BUCKETS
            if rows <= most_rows
            for copies in (0, rows * PAGE_SIZE)
        ]
        size = packed_size(self._shapes[-1], context)
        self._packed = torch.zeros((len(spares), size), dtype=torch.long, device=device)
        self._replays: dict[Shape, Pass] = {}
        for shape in reversed(self._shapes):  # The largest first, whose memory the others reuse.
            self._fill([], shape)
            self._replays[shape] = record(partial(run, [Batch(own, shape) for own in self._packed]))

    def forward(self, spans: Sequence[Span]) -> torch.Tensor | None:
        """None if no graph is large enough."""
        need = exact_shape(spans, 1)
        for shape in self._shapes:
            if shape.rows >= need.rows and shape.copies >= need.copies:
                self._fill(spans, shape)
                return self._replays[shape]()[: need.wanted].to(torch.float32, copy=True)
        return None

    def _fill(self, spans: Sequence[Span], shape: Shape) -> None:
        for index, own in enumerate(views(spans, self._spares)):
            packed = pack(own, shape, self._spares[index])
            self._packed[index, : len(packed)].copy_(packed, non_blocking=True)

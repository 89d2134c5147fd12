"""The torch executor: a transformers model over our KV pages, as fast as it can be trusted."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch

from specrouter.backends import trust
from specrouter.backends.transformers import attention
from specrouter.backends.transformers.batch import Batch, exact_shape, pack
from specrouter.backends.transformers.graphs import BUCKETS, Graphs, Recorder, cuda_recorder
from specrouter.backends.transformers.kv_store import KvStore
from specrouter.backends.transformers.loading import load_model
from specrouter.errors import SetupError, first_line
from specrouter.models.executor import Array, Span
from specrouter.models.placement import Placement

log = logging.getLogger(__name__)

_GRAPH_QUERIES, _EAGER_QUERIES = 16, 64  # In one tile of the kernel.
_MOST_EXPERT_ROWS = 2  # In a graph, transformers may copy an expert's weights for each row.


class TorchExecutor:
    backend = "torch"
    promise = "up to rounding"

    def __init__(self, placement: Placement, store: KvStore) -> None:
        """Checks the model against stock transformers. That writes to its first KV pages."""
        self.device = placement.device
        self.store = store
        self.attend: attention.Attend = attention.attend_in_turn
        self.graphs: Graphs | None = None
        self._placement = placement
        self._source = source = placement.source
        self._windows = [mixer.window for mixer in placement.mixers]
        try:
            self.model = load_model(placement)
            self._input_device = self.model.get_input_embeddings().weight.device
            stock = trust.stock_logits(self.model, source)
            if not self.model.is_backend_compatible():
                raise ValueError(
                    f"transformers cannot page the attention of {source.architecture.family}"
                )
            self.model.set_attn_implementation(attention.NAME)
            self._expect(stock, "its logits over paged KV differ, so it cannot be rolled back")
        except trust.BrokenWeights:
            raise
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{self.device} ran out of memory for {placement.spec.name}; lower --kv-memory"
            ) from error
        except Exception as error:
            cause = first_line(error)
            raise SetupError(f"cannot run {source.name} on torch: {cause}") from error
        if all(device.startswith("cuda") for device in placement.shares):
            alone = len(placement.shares) == 1
            self.accelerate(cuda_recorder(self._input_device) if alone else None)

    def accelerate(self, record: Recorder | None) -> None:
        """Moves to the kernel and then to graphs, each only if it gives what came before it."""

        def use_kernel() -> None:
            from specrouter.backends.transformers.kernel import attend_in_tiles

            self.attend = attend_in_tiles

        def use_graphs(record: Recorder) -> None:
            context, tile = self._source.architecture.context, self._tile(_GRAPH_QUERIES)
            most = _MOST_EXPERT_ROWS if self._source.expert_parameters else BUCKETS[-1]
            with torch.inference_mode():
                self.graphs = Graphs(
                    self._run, record, self._input_device, context, self.store.spare, tile, most
                )

        if self._try("the attention kernel", use_kernel) and record:
            self._try("CUDA graphs", partial(use_graphs, record))

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Array:
        logits = self.graphs.forward(spans) if self.graphs else None
        if logits is None:
            shape, device = exact_shape(spans, self._tile(_EAGER_QUERIES)), self._input_device
            packed = pack(spans, shape, self.store.spare).to(
                device, non_blocking=device.type == "cuda"
            )
            logits = self._run(Batch(packed, shape, spans)).float()
        return logits.numpy() if logits.device.type == "cpu" else logits

    def _run(self, batch: Batch) -> torch.Tensor:
        paging = attention.Paging(batch, self.store, self._windows, self.attend)
        output = self.model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.wanted,
            use_cache=False,
            paging=lambda: paging,
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def _tile(self, queries: int) -> int:
        mixer = self._placement.mixers[0]
        return max(1, queries * mixer.kv_heads // mixer.heads)

    def _try(self, name: str, switch: Callable[[], None]) -> bool:
        before = self.attend, self.graphs
        expected = trust.our_logits(self.forward, self._source)
        try:
            switch()
            self._expect(expected, "the logits differ")
        except Exception as error:
            log.warning(
                "%s runs without %s: %s", self._placement.spec.name, name, first_line(error)
            )
            self.attend, self.graphs = before
            return False
        return True

    def _expect(self, expected: Array, otherwise: str) -> None:
        ours = trust.our_logits(self.forward, self._source)
        if not trust.agree(ours, expected, self._placement.spec.dtype):
            raise ValueError(otherwise)

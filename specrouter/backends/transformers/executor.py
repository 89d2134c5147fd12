"""The torch executor: a transformers model over our KV pages, as fast as it can be trusted."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from specrouter.backends import load_checks
from specrouter.backends.batch import Batch, Form, Terms, batches_of
from specrouter.backends.graphs import Graphs, Recorder, cuda_recorder
from specrouter.backends.heads.states import States
from specrouter.backends.kv_store import KvMemory
from specrouter.backends.transformers import attention, support
from specrouter.backends.transformers.delta_net import paged_delta_net
from specrouter.backends.transformers.loading import layers_of, load_model
from specrouter.errors import SetupError, first_line
from specrouter.models.executor import Array, Span
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.part import Part
from specrouter.models.placement import Placement

log = logging.getLogger(__name__)

_MOST_ROWS = 128  # In a graph, which keeps logits for each.
_MOST_EXPERT_ROWS = 2  # In a graph, transformers may copy an expert's weights for each row.
# What replaces the forward pass of a mixer's module. transformers calls ours for attention through
# its own interface.
_FORWARDS: dict[type[Part], Callable[..., Any]] = {DeltaNet: paged_delta_net}


def attend_in_tiles(
    queries: torch.Tensor, stored: torch.Tensor, batch: Batch, terms: Terms
) -> torch.Tensor:
    from specrouter.backends.triton.kernels.attention import attend
    from specrouter.backends.triton.launch import Scratch, on

    by_row = queries.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    with on(by_row.device):
        mixed = attend(Scratch(by_row.device), by_row, stored, batch, terms)
    return mixed.view(*by_row.shape[:2], -1)


class TorchExecutor:
    backend = "torch"
    promise = "up to rounding"

    def __init__(self, placement: Placement, memory: KvMemory) -> None:
        """Checks the model against stock transformers. That writes to its first KV pages."""
        self.device = placement.device
        self.memory = memory
        self.attend: attention.Attend = attention.attend_in_turn
        self.graphs: Graphs | None = None
        self._placement = placement
        self._readers: list[States] = []
        self._taps: dict[int, torch.Tensor] = {}
        self._source = source = placement.source
        self._mixers = source.architecture.mixers
        self._form = Form(_MOST_ROWS, memory.spares(bool(placement.limits)))
        try:
            if why_not := support.obstacle(placement.mixers):
                raise ValueError(why_not)
            self.model = load_model(placement)
            self._input_device = self.model.get_input_embeddings().weight.device
            stock = load_checks.stock_logits(self.model, source)
            self.model.set_attn_implementation(attention.NAME)
            forwards = {mixer.module: _FORWARDS.get(type(mixer)) for mixer in placement.mixers}
            for path, module in self.model.named_modules():
                if forward := forwards.get(path.rpartition(".")[2]):
                    vars(module)["forward"] = partial(forward, module)
            self._expect(stock, "its logits over paged KV differ, so it cannot be rolled back")
        except load_checks.BrokenWeights:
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
            from specrouter.backends.triton.kernels.attention import tile_of

            self.attend = attend_in_tiles
            self._form = self._form._replace(tile=tile_of(self._placement.mixers, self.model.dtype))

        def use_graphs(record: Recorder) -> None:
            context, device = self._source.architecture.context, self._input_device
            most = _MOST_EXPERT_ROWS if self._source.expert_parameters else _MOST_ROWS
            with torch.inference_mode():
                self.graphs = Graphs(self._run, record, device, context, self._form, most)

        # A graph cannot follow which states a pass reads.
        if (
            self._try("the attention kernel", use_kernel)
            and record
            and not self._placement.recurrent
        ):
            self._try("CUDA graphs", partial(use_graphs, record))

    def leave_states(self, states: States) -> None:
        """From now on, with every pass."""

        def entering(tap: int, _: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            self._taps[tap] = (given[0] if given else named["hidden_states"])[0].clone()

        def leaving(tap: int, _: Any, __: Any, output: Any) -> None:
            self._taps[tap] = output[0][0]

        if self.graphs:
            log.info("%s runs without CUDA graphs, for its head's sake", self._placement.spec.name)
        _, layers = layers_of(self.model)
        for tap in states.taps:
            if tap < len(layers):
                layers[tap].register_forward_pre_hook(partial(entering, tap), with_kwargs=True)
            else:
                self.model.base_model.register_forward_hook(partial(leaving, tap))
        self.graphs = None
        self._readers.append(states)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Array:
        logits = self.graphs.forward(spans) if self.graphs else None
        if logits is None:
            logits = self._run(batches_of(spans, self._form, self._input_device)).float()
        else:
            logits = logits.to(torch.float32, copy=True)
        for states in self._readers:
            taps = [self._taps[tap].to(states.stored) for tap in states.taps]
            states.keep(spans, torch.cat(taps, dim=1))
        self._taps.clear()
        return logits.numpy() if logits.device.type == "cpu" else logits

    def _run(self, batches: Sequence[Batch]) -> torch.Tensor:
        batch = batches[0]
        paging = attention.Paging(batch, batches[-1], self.memory, self._mixers, self.attend)
        output = self.model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.wanted,
            use_cache=False,
            paging=lambda: paging,
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def _try(self, name: str, switch: Callable[[], None]) -> bool:
        before = self.attend, self.graphs
        expected = load_checks.our_logits(self.forward, self._source)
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
        ours = load_checks.our_logits(self.forward, self._source)
        if not load_checks.agree(ours, expected, self._placement.spec.dtype):
            raise ValueError(otherwise)

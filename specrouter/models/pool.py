"""A loaded pool: models that share a vocabulary, cheapest first."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from specrouter.errors import SetupError
from specrouter.models import machine
from specrouter.models.arrays import namespace
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.executor import PAGE_SIZE, Array, Executor, Span
from specrouter.models.native.executor import NativeExecutor, open_cpu
from specrouter.models.placement import Placement, count_pages, place
from specrouter.models.pool_file import PoolSpec
from specrouter.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NEVER = -1e4  # The logit of a token that a drafter does not have.


@dataclass
class Model:
    placement: Placement
    executor: Executor
    vocabulary: int  # The target's. A drafter's own may be padded to another size.

    @property
    def context(self) -> int:
        return self.placement.checkpoint.context

    def forward(self, spans: Sequence[Span]) -> Array:
        own = self.placement.checkpoint.vocabulary
        if own >= self.vocabulary:
            return self.executor.forward(spans)[:, : self.vocabulary]
        known = [s._replace(tokens=[min(token, own - 1) for token in s.tokens]) for s in spans]
        logits = self.executor.forward(known)
        xp, shape = namespace(logits), (len(logits), self.vocabulary)
        widened = xp.full(shape, _NEVER, dtype=logits.dtype, device=logits.device)
        widened[:, :own] = logits
        return widened


class Pool:
    def __init__(
        self,
        spec: PoolSpec,
        *,
        backend: str = "auto",
        threads: int | None = None,
        instruction_set: str | None = None,
        max_model_len: int | None = None,
        kv_memory: int | None = None,
    ) -> None:
        self.spec = spec
        self.target = spec.target.name
        threads = threads or machine.cores()
        cpu, instruction_set = open_cpu(threads, instruction_set)
        self.machine = f"{machine.processor()}, {instruction_set}, {threads} threads"

        placements = place(spec, backend)
        self.checkpoint = placements[-1].checkpoint
        self.tokenizer = Tokenizer(self.checkpoint.tokenizer)
        for placement in placements[:-1]:
            _check_vocabulary(placement.checkpoint, self.checkpoint)
        if max_model_len and max_model_len > self.checkpoint.context:
            raise SetupError(
                f"--max-model-len is {max_model_len}, but {self.target} holds "
                f"{self.checkpoint.context} tokens; lower it"
            )
        context = max_model_len or self.checkpoint.context
        self.pages = count_pages(placements, context, kv_memory, fixed=bool(max_model_len))
        self.context = min(context, self.pages * PAGE_SIZE)
        if self.context < context:
            log.warning("KV memory holds %d tokens, so that is the context", self.context)

        executors: dict[str, Executor] = {}
        for placement in reversed(placements):
            model = placement.spec
            log.info("Loading %s (%s, %s)", model.name, model.backend, _size(placement))
            if model.backend == "torch":
                from specrouter.models.torch.executor import TorchExecutor

                executors[model.name] = TorchExecutor(
                    placement.checkpoint, model.device, self.pages, threads
                )
            elif isinstance(target := executors.get(self.target), NativeExecutor) and (
                model.from_target
            ):
                executors[model.name] = target.derive(model.quantization, model.layers)
            else:
                executors[model.name] = NativeExecutor.load(
                    placement.checkpoint, model.quantization, self.pages, cpu
                )
        self.models = {
            p.spec.name: Model(p, executors[p.spec.name], self.checkpoint.vocabulary)
            for p in placements
        }

    @property
    def kv_owners(self) -> dict[str, str]:
        """For each model, the model whose KV pages it uses."""
        return {
            name: self.target if model.placement.spec.from_target else name
            for name, model in self.models.items()
        }

    @property
    def promise(self) -> str:
        """The sense in which speculation leaves the output unchanged."""
        if self.spec.rule == "classical":
            return "in distribution"
        return (
            "bitwise" if self.models[self.target].executor.backend == "native" else "up to rounding"
        )


def _size(placement: Placement) -> str:
    return f"{placement.read_bytes / 1e9:.2f} GB"


def _check_vocabulary(drafter: Checkpoint, target: Checkpoint) -> None:
    if drafter is target:
        return
    ours, theirs = (
        {token: text for text, token in checkpoint.tokenizer.get_vocab().items()}
        for checkpoint in (drafter, target)
    )
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise SetupError(
                f"{drafter.source} and {target.source} have different vocabularies: token {token} "
                f"is {ours[token]!r} in one and {theirs[token]!r} in the other; choose a drafter "
                "of the target's family"
            )

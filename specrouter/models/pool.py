"""A loaded pool: models that give logits over the target's ids, cheapest first."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specrouter.models.arrays import NEVER, namespace
from specrouter.models.bridge import Bridge
from specrouter.models.executor import Array, Executor, Span
from specrouter.models.heads.head import Head
from specrouter.models.local_limits import LocalLimits
from specrouter.models.placement import Placement, whole_copies
from specrouter.models.pool_file import PoolSpec
from specrouter.models.sources.source import Source
from specrouter.models.time_sharing import TimeSharing
from specrouter.models.tokenizer import Tokenizer


@dataclass
class Model:
    placement: Placement
    executor: Executor
    vocabulary: int  # The target's. A drafter's own may be padded to another size.
    bridge: Bridge | None = None  # If it has another tokenizer. Its spans then hold its own tokens.

    @property
    def context(self) -> int:
        return self.placement.source.architecture.context

    @property
    def head(self) -> Head | None:
        source = self.placement.source
        return source if isinstance(source, Head) else None

    def forward(self, spans: Sequence[Span]) -> Array:
        size, forward = self.placement.source.architecture.vocabulary, self.executor.forward
        if size >= self.vocabulary and not self.bridge:
            return forward(spans)[:, : self.vocabulary]
        known = [s._replace(tokens=[min(token, size - 1) for token in s.tokens]) for s in spans]
        logits = forward(known)
        if self.bridge:
            return self.bridge.carry(logits[_picked_rows(spans)])
        xp, shape = namespace(logits), (len(logits), self.vocabulary)
        widened = xp.full(shape, NEVER, dtype=logits.dtype, device=logits.device)
        widened[:, :size] = logits
        return widened


def _picked_rows(spans: Sequence[Span]) -> list[int]:
    rows, first = [], 0
    for span in spans:
        rows += [first + row for row in span.picked or range(span.wanted)]
        first += span.wanted
    return rows


@dataclass(eq=False)
class Pool:
    """`backends.opening.open_pool` loads one."""

    spec: PoolSpec
    models: dict[str, Model]
    tokenizer: Tokenizer
    pages: int  # Of KV, for each model that has its own.
    context: int
    machine: str  # What its latencies depend on.
    local_limits: dict[str, LocalLimits]  # Of the models that keep local pages apart.
    time_sharing: TimeSharing = field(default_factory=TimeSharing)  # With other pools.

    @property
    def target(self) -> str:
        return self.spec.target.name

    @property
    def source(self) -> Source:
        """The target's."""
        return self.models[self.target].placement.source

    @property
    def kv_owners(self) -> dict[str, str]:
        """For each model, the model whose KV pages it uses."""

        def borrows(model: Model) -> bool:
            return not model.head.has_kv if model.head else model.placement.spec.from_target

        return {name: self.target if borrows(m) else name for name, m in self.models.items()}

    @property
    def excerptable(self) -> dict[str, int]:
        """The drafters that can read an excerpt, having KV of their own, with their contexts."""
        owners = set(self.kv_owners.values()) - {self.target}
        return {name: model.context for name, model in self.models.items() if name in owners}

    @property
    def heads(self) -> dict[str, list[str]]:
        """For each head, the models whose passes leave states for it. The target is the last."""
        placements = [model.placement for model in self.models.values()]
        writers = [placement.spec.name for placement in whole_copies(placements)]
        return {name: writers for name, model in self.models.items() if model.head}

    @property
    def bridges(self) -> dict[str, Bridge]:
        return {name: model.bridge for name, model in self.models.items() if model.bridge}

    @property
    def promise(self) -> str:
        """The sense in which speculation leaves the output unchanged."""
        if self.spec.rule == "classical":
            return "in distribution"
        return self.models[self.target].executor.promise

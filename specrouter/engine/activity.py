"""What the engine has been running lately, for those who watch it."""

from collections import Counter, deque
from typing import NamedTuple

from specrouter.names import Chain
from specrouter.routing.cost import Load
from specrouter.speculation.step import Step

_STEPS = 256  # A few answers: enough to average over, and recent enough to be called active.


class _Record(NamedTuple):
    chain: Chain
    planned: bool  # Chosen by the planner, not pinned.
    ms: float  # The request's share of its round.
    tokens: int


class Activity:
    def __init__(self) -> None:
        self.band = 0.0  # Those of the latest step.
        self.load = Load()
        self._records: deque[_Record] = deque(maxlen=_STEPS)

    def record(self, step: Step, band: float, load: Load, round_ms: float, planned: bool) -> None:
        self.band, self.load = band, load._replace(other_rows=0)
        if not load.other_rows:
            ms = round_ms / load.requests
            self._records.append(_Record(step.chain, planned, ms, len(step.chosen)))

    def planned_chain(self) -> Chain | None:
        """The chain that made the most tokens in the planner's latest steps."""
        tokens = Counter[Chain]()
        for record in [record for record in self._records if record.planned][-_STEPS // 4 :]:
            tokens[record.chain] += record.tokens
        return max(tokens, key=tokens.__getitem__, default=None)

    def ms_per_token(self, chain: Chain) -> float | None:
        records = [record for record in self._records if record.chain == chain]
        return sum(r.ms for r in records) / sum(r.tokens for r in records) if records else None

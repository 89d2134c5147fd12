"""What the engine has been running lately, for those who watch it."""

from collections import Counter, deque
from typing import NamedTuple

from specrouter.names import Chain
from specrouter.profiling.meter import Meter
from specrouter.routing.cost import Load
from specrouter.routing.lengths import rows_for
from specrouter.routing.profile import Profile
from specrouter.speculation.step import Step

_STEPS = 256  # A few answers: enough to average over, and recent enough to be called active.


class _Record(NamedTuple):
    chain: Chain
    planned: bool  # Chosen by the planner, not pinned.
    ms: float  # The request's share of its round.
    tokens: int
    # What the profile expected of the step's passes and of its rows, before it saw their results.
    predicted_ms: float
    predicted_tokens: float


class Activity:
    def __init__(self, profile: Profile) -> None:
        self.band = 0.0  # Those of the latest step.
        self.load = Load()
        self._profile = profile
        self._records: deque[_Record] = deque(maxlen=_STEPS)

    def record(self, step: Step, band: float, load: Load, meter: Meter, planned: bool) -> None:
        """The profile must not have learnt from this step yet."""
        self.band, self.load = band, load._replace(other_rows=0)
        if load.other_rows:
            return
        rows = step.result.tree.rows
        if step.result.tree.size and not rows:
            pair = self._profile.agreement(step.chain[-2], step.chain[-1], band)
            rows = [row for row in rows_for(pair, step.result.tree.draft, {}) if not row.path]
        expected = 1 + sum(row.chance for row in rows)
        ms, predicted_ms = meter.spent_ms / load.requests, meter.predicted_ms / load.requests
        self._records.append(
            _Record(step.chain, planned, ms, len(step.result.chosen), predicted_ms, expected)
        )

    def planned_chain(self) -> Chain | None:
        """The chain that made the most tokens in the planner's latest steps."""
        tokens = Counter[Chain]()
        for record in [record for record in self._records if record.planned][-_STEPS // 4 :]:
            tokens[record.chain] += record.tokens
        return max(tokens, key=tokens.__getitem__, default=None)

    def ms_per_token(self, chain: Chain) -> tuple[float, float] | None:
        """Predicted and observed, over the chain's latest steps."""
        if not (records := [record for record in self._records if record.chain == chain]):
            return None
        predicted = sum(r.predicted_ms for r in records) / sum(r.predicted_tokens for r in records)
        return predicted, sum(r.ms for r in records) / sum(r.tokens for r in records)

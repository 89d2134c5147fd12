"""How much a round spends beyond one row for each stream, and what that buys."""

from collections.abc import Collection

import numpy as np

from specrouter.engine.generation import Generation
from specrouter.kv.transcript import Transcript
from specrouter.routing.cost import CATCH_UP_REACH
from specrouter.routing.latency import ROWS
from specrouter.routing.profile import Profile

# The lesser of a time and a number of the streams' own passes. While one request's stream waits
# on another's work, that keeps its longest gap to several times its usual one. Otherwise the
# limit is only how long a new request may wait for the round under way.
_SHARED_MS, _SHARED_PASSES = 500, 2.5
_ALONE_MS, _ALONE_PASSES = 2000, 32
_FEWEST_ROWS = 16  # Of a drafter's catch-up, which must outrun the target's own progress.
_SCORED_ROWS = 128  # Each of these holds logits for the whole vocabulary.


class Budget:
    def __init__(
        self, profile: Profile, generations: Collection[Generation], others_wait: bool
    ) -> None:
        """`others_wait` says whether another pool wants the cores."""
        self._profile = profile
        streams = {g.owners: len(g.transcript.tokens) for g in generations if g.is_streaming}
        shared = others_wait or (streams and len({g.owners for g in generations}) > 1)
        most_ms, passes = (_SHARED_MS, _SHARED_PASSES) if shared else (_ALONE_MS, _ALONE_PASSES)
        context = sum(streams.values())
        usual = float(profile.pass_ms(profile.target, max(1, len(streams)), context, context))
        self.ms = min(most_ms, passes * usual)
        self._least_scored_ms = self.ms / _SCORED_ROWS
        self._row_ms = self._marginal_ms(profile.target)
        self._score_ms = profile.slowdown * profile.latencies[profile.target].per_score
        self._under_way: set[tuple[str, bytes]] = set()

    def row_ms(self, computed: int, rows: int, scoring: bool) -> float:
        """What one of the target's next rows adds to a pass."""
        ms = self._row_ms + self._score_ms * (computed + min(rows, self.ms / self._row_ms) / 2)
        # Scoring a row, head and softmax, takes about as long as computing it.
        return max(2 * ms, self._least_scored_ms) if scoring else ms

    def catch_up(self, drafter: str, transcript: Transcript) -> int:
        """As many of the drafter's missing rows as the budget covers, which then pays for them.

        None, if another transcript is computing the same page: this one will share it instead.
        """
        page = transcript.state(drafter).next_page()
        _, length, most = transcript.view(drafter)
        done = length - most
        if self.ms <= 0 or (drafter, page) in self._under_way:
            return 0
        if page:
            self._under_way.add((drafter, page))
        rows = np.arange(1.0, most + 1)
        scores = rows * np.minimum(done + rows / 2, CATCH_UP_REACH)
        ms = self._profile.pass_ms(drafter, rows, done, scores)
        count = max(min(most, _FEWEST_ROWS), int(np.searchsorted(ms, self.ms)))
        self.ms = 0 if count < most else self.ms - count * self._marginal_ms(drafter)
        return count

    def _marginal_ms(self, model: str) -> float:
        """Rows that join a pass share its fixed cost, so each is charged as in a full one."""
        return float(self._profile.pass_ms(model, ROWS[-1])) / ROWS[-1]

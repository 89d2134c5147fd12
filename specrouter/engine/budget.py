"""How many rows of prompts and of drafters' catch-up one round takes on."""

import numpy as np

from specrouter.kv.sequence import Sequence
from specrouter.routing.cost import CATCH_UP_REACH
from specrouter.routing.latency import ROWS
from specrouter.routing.profile import Profile

# While streams wait on a round, it spends the lesser of these on other work.
_SHARED_MS, _SHARED_PASSES = 500, 8
_ALONE = 4  # Otherwise, this many times as much.
_FEWEST_ROWS = 16
_SCORED_ROWS = 128  # Each of these holds logits for the whole vocabulary.


class Budget:
    def __init__(self, profile: Profile, shared: bool) -> None:
        self._profile = profile
        self._ms = min(_SHARED_MS, _SHARED_PASSES * float(profile.pass_ms(profile.target, 1)))
        self._ms *= 1 if shared else _ALONE
        self._scored_rows = _SCORED_ROWS
        self._under_way: set[tuple[str, bytes]] = set()

    def afford(self, model: str, sequence: Sequence, scoring: bool = False) -> int:
        """As many of the model's missing rows as the budget covers, which then pays for them.

        None, if another sequence is computing the same page: this one will share it instead.
        """
        most, done = sequence.lag(model), sequence.computed[model]
        page = sequence.next_shareable(model)
        if scoring:
            most = min(most - 1, self._scored_rows)
        if self._ms <= 0 or not most or (model, page) in self._under_way:
            return 0
        if page:
            self._under_way.add((model, page))
        rows = np.arange(1.0, (min(most, ROWS[-1]) if model == self._profile.target else most) + 1)
        reach = np.inf if model == self._profile.target else CATCH_UP_REACH
        ms = self._profile.pass_ms(model, rows, done, rows * np.minimum(done + rows / 2, reach))
        count = max(min(most, _FEWEST_ROWS), int(np.searchsorted(ms, self._ms)))
        # Rows that join a pass share its fixed cost, so each is charged at the rate of a full one.
        self._ms -= count * float(self._profile.pass_ms(model, ROWS[-1])) / ROWS[-1]
        if count < most:
            self._ms = 0
        self._scored_rows -= count if scoring else 0
        return count

"""Whether a step's batch left room for speculation. If not, the step says nothing of drafters."""

from specrouter.engine.request import Speculation
from specrouter.routing.cost import Costs, Load
from specrouter.routing.planner import Planner

PAYS = 1.2  # A smaller speed-up is within the noise of a zone's steps.
_FRESH_MS = 5000  # Speed-ups are predicted again after this much model time.


class Crowding:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._speedups: dict[tuple[Speculation, float, Load], float] = {}
        self._predicted_at = planner.profile.observed_ms

    def is_crowded(self, wish: Speculation, band: float, load: Load) -> bool:
        """A batch is crowded if it holds a prompt, or if its size is why speculation hardly pays:
        it takes away most of what the same request would gain alone."""
        if load.other_rows or load.requests == 1:
            return load.other_rows > 0
        context = 2 ** round(load.context).bit_length() * 3 // 4  # Rounded, for the cache.
        loads = (Load(n, context, 0, load.rounded().excerpts) for n in (1, load.requests))
        alone, here = (self._speedup(wish, band, each) for each in loads)
        return alone > 1 and here < min(PAYS, (1 + alone) / 2)

    def _speedup(self, wish: Speculation, band: float, load: Load) -> float:
        """Predicted, for the pinned chain or else the best."""
        planner, profile = self._planner, self._planner.profile
        if profile.observed_ms - self._predicted_at > _FRESH_MS:
            self._speedups, self._predicted_at = {}, profile.observed_ms
        if (key := (wish, band, load)) not in self._speedups:
            costs = Costs(profile, band, load)
            plain = planner.predict((profile.target,), None, costs)
            if wish.chain:
                plan = planner.predict(wish.chain, wish.lengths, costs)
            else:
                plan = planner.rank(band, load)[0]
            self._speedups[key] = plain.ms_per_token / plan.ms_per_token
        return self._speedups[key]

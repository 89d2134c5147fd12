"""A head as a drafter. It can only start a chain."""

from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Brief, Pace, Verify
from specrouter.speculation.drafters.model import ModelDrafter
from specrouter.speculation.driver import Work


class HeadDrafter(ModelDrafter):
    def __init__(self, name: str, context: int, brief: Brief, depth: int) -> None:
        """It proposes at most `depth` tokens from one true state."""
        super().__init__(name, context, brief)
        self._depth = depth

    def propose(self, most: int, verify: Verify, pace: Pace | None) -> Work[list[Proposal]]:
        reading = self._transcript.reading(self._name)
        assert reading
        left = reading.known + self._depth + 1 - len(self._transcript.tokens)
        return super().propose(min(most, left), verify, pace)

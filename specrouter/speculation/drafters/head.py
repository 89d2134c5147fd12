"""A head as a drafter. It can only start a chain."""

from specrouter.kv.states.head import HeadState
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import DrafterInputs, DraftPolicy, Verify
from specrouter.speculation.drafters.model import ModelDrafter
from specrouter.speculation.driver import Work


class HeadDrafter(ModelDrafter):
    def __init__(self, name: str, context: int, inputs: DrafterInputs, depth: int) -> None:
        """It proposes at most `depth` tokens from one true state."""
        super().__init__(name, context, inputs)
        self._depth = depth

    def propose(
        self, most: int, verify: Verify, policy: DraftPolicy | None
    ) -> Work[list[Proposal]]:
        state = self._transcript.state(self._name)
        assert isinstance(state, HeadState)
        left = state.known + self._depth + 1 - len(self._transcript.tokens)
        return super().propose(min(most, left), verify, policy)

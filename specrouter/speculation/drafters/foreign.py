"""A model with another tokenizer as a drafter.

It chooses among the target's tokens, as any level does. But one that it spells in several pieces
comes out as several tokens, which are joined here.
"""

import math

from specrouter.models.bridge import Bridge
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import DrafterInputs
from specrouter.speculation.drafters.model import ModelDrafter

_MOST_JOINED = 4  # The start of a token need not be a token, so more than two may have to meet.


class ForeignDrafter(ModelDrafter):
    def __init__(self, name: str, context: int, inputs: DrafterInputs, bridge: Bridge) -> None:
        super().__init__(name, context, inputs)
        self._bridge = bridge

    def _extend(self, draft: list[Proposal], more: list[Proposal]) -> None:
        # Its logits speak of pieces: they are not the distribution that its proposals come from.
        draft += (proposal._replace(logits=None, scores=None) for proposal in more)
        for count in range(min(_MOST_JOINED, len(draft)), 1, -1):
            pieces = draft[-count:]
            if (token := self._bridge.joined([piece.token for piece in pieces])) is not None:
                confidence = math.prod(piece.confidence for piece in pieces)
                others = tuple(other for other in pieces[0].runners_up if other[0] != token)
                draft[-count:] = [Proposal(token, confidence, runners_up=others)]
                self._transcript.rollback(len(self._transcript.tokens) - count)
                self._transcript.extend([token])
                return

"""A model with another tokenizer as a drafter.

It chooses among the target's tokens, as any level does. But one that it spells in several pieces
comes out as several tokens, which are joined here.
"""

import math

from specrouter.kv.bridged import BridgedTranscript
from specrouter.models.bridge import Bridge
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Brief
from specrouter.speculation.drafters.model import ModelDrafter

_MOST_JOINED = 4  # The start of a token need not be a token, so more than two may have to meet.


class ForeignDrafter(ModelDrafter):
    def __init__(self, name: str, context: int, brief: Brief, bridge: Bridge) -> None:
        super().__init__(name, context, brief)
        assert isinstance(brief.transcript, BridgedTranscript)
        self._surplus = brief.transcript.surplus
        self._bridge = bridge

    def lag(self, length: int) -> int | None:
        return super().lag(length + self._surplus(self._name))

    def _extend(self, own: list[Proposal], more: list[Proposal]) -> None:
        # Its logits speak of pieces: they are not the distribution that its proposals come from.
        own += (proposal._replace(logits=None, scores=None) for proposal in more)
        for count in range(min(_MOST_JOINED, len(own)), 1, -1):
            pieces = own[-count:]
            if (token := self._bridge.joined([piece.token for piece in pieces])) is not None:
                confidence = math.prod(piece.confidence for piece in pieces)
                others = tuple(other for other in pieces[0].runners_up if other[0] != token)
                own[-count:] = [Proposal(token, confidence, runners_up=others)]
                self._transcript.rollback(len(self._transcript.tokens) - count)
                self._transcript.tokens.append(token)
                return

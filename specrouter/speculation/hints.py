"""Tells a drafter that reads an excerpt what the lookup finds in the part that it skips."""

import math
from collections.abc import Sequence

from specrouter.kv.transcript import Transcript
from specrouter.names import OPENING
from specrouter.node import Node
from specrouter.sampling.hints import Hint
from specrouter.speculation.drafters.lookup import LONGEST_MATCH, Lookup

_EVEN_MATCH = 3.3  # After a match this long, the lookup is as often right as the drafter is.


class Hints:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._lookup = Lookup()

    def after(self, drafter: str, rows: Sequence[Node]) -> tuple[Hint, ...]:
        """For each row whose latest tokens occur in the skipped part, what followed them there."""
        if not (skipped := self._transcript.view(drafter).skipped):
            return ()
        tokens, hints = self._transcript.tokens, []
        for index, row in enumerate(rows):
            latest = row.text(tokens, max(0, row.position - LONGEST_MATCH))
            # A match that ends just inside the window begins where the drafter cannot see it.
            end = min(OPENING + skipped + 8, self._transcript.committed)
            matched, place = self._lookup.find(latest, tokens, end)
            if matched:
                hints.append(Hint(index, tokens[place], 2 * math.log(matched / _EVEN_MATCH)))
        return tuple(hints)

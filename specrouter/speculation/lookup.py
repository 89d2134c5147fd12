"""Drafters that copy: they find the latest tokens in a text, and propose what followed there."""

from specrouter.speculation.grammar import Constraint
from specrouter.speculation.proposal import Proposal

_SIZES = (8, 3, 2, 1)  # The n-grams indexed. The longest that is found supplies the candidates.
_CANDIDATES = 4  # The latest places kept for each n-gram.
_LONGEST_MATCH = 40


class Lookup:
    """Copies from the request's own tokens or, given a `text`, from that.

    Indexing a token and proposing one cost the same however long the text is.
    """

    def __init__(self, text: list[int] | None = None, constraint: Constraint | None = None) -> None:
        self._text = text
        self._constraint = constraint
        self._places: dict[tuple[int, ...], tuple[int, ...]] = {}  # What follows each n-gram.
        self._indexed = 1

    @classmethod
    def of_prediction(
        cls, prompt: list[int], prediction: list[int], constraint: Constraint | None = None
    ) -> "Lookup":
        """The prediction follows the prompt's end, so that it matches from its first token."""
        return cls(prompt[-_LONGEST_MATCH:] + prediction, constraint)

    def propose(self, tokens: list[int], committed: int, most: int) -> list[Proposal]:
        """Under a grammar: the tokens that it forces, and then a copy as far as it allows one."""
        if not self._constraint:
            return self._copy(tokens, committed, most)
        forced = self._constraint.forced(tokens, most)
        tokens += (proposal.token for proposal in forced)
        try:
            copied = self._copy(tokens, committed, most - len(forced))
            return forced + self._constraint.trim(tokens, copied)
        finally:
            del tokens[len(tokens) - len(forced) :]

    def _copy(self, tokens: list[int], committed: int, most: int) -> list[Proposal]:
        text = tokens if self._text is None else self._text
        self._index(text, committed if self._text is None else len(text))
        found = (self._places.get(tuple(tokens[-size:])) for size in _SIZES)
        places = next(filter(None, found), ())
        if not places:
            return []
        matched, place = max((_match(tokens, text, place), place) for place in places)
        copied = text[place : place + most]
        if self._text is None and copied:  # A copy that runs into its own start repeats.
            copied = (copied * -(-most // len(copied)))[:most]
        # Each accepted token lengthens the match, and a longer match is likelier to go on.
        return [Proposal(t, (matched + i) / (matched + i + 4)) for i, t in enumerate(copied)]

    def _index(self, text: list[int], end: int) -> None:
        for place in range(self._indexed, end):
            for size in _SIZES:
                if size <= place:
                    gram = tuple(text[place - size : place])
                    self._places[gram] = (*self._places.get(gram, ())[1 - _CANDIDATES :], place)
        self._indexed = max(self._indexed, end)


def _match(tokens: list[int], text: list[int], place: int) -> int:
    """How many tokens before `place` equal the end of `tokens`."""
    most = min(_LONGEST_MATCH, place, len(tokens))
    return next((n for n in range(most) if text[place - 1 - n] != tokens[-1 - n]), most)

"""A lookup across requests: it counts what followed the latest tokens in earlier answers."""

from array import array
from collections import Counter

from specrouter.sampling.proposal import Proposal

_SIZE = 1 << 18  # Tokens kept: about a thousand answers, in 8 MiB.
_GRAM = 3  # A place is found by this many tokens before it. Fewer are mostly chance.
_PLACES = 12  # The latest places of that n-gram, which vote.
_LONGEST_MATCH = 24  # A longer one is hardly surer, and takes longer to measure.
_GAP = -1  # Ends each answer.
_RUNNERS_UP = 2


class Archive:
    """The latest answers, in a ring. A place counts every token that was ever added."""

    def __init__(self, size: int = _SIZE) -> None:
        self._size = size
        self._end = 0
        self._tokens = array("q", [_GAP]) * size
        self._keys = array("q", [0]) * size  # Of the scope and the n-gram before each place.
        # By key, the latest place; and by place, the one before it with a key in the same slot.
        self._latest = array("q", [-1]) * size
        self._earlier = array("q", [-1]) * size

    def add(self, scope: str, tokens: list[int], start: int) -> None:
        """The answer is `tokens[start:]`. The prompt's end goes with it, to be matched."""
        start = max(start, _GRAM, len(tokens) - self._size // 8)
        for index in range(max(0, start - _LONGEST_MATCH), len(tokens)):
            slot = self._append(tokens[index])
            if index >= start:
                self._keys[slot] = key = hash((scope, *tokens[index - _GRAM : index]))
                self._earlier[slot] = self._latest[key % self._size]
                self._latest[key % self._size] = self._end - 1
        self._append(_GAP)

    def follow(self, scope: str, tokens: list[int], most: int) -> list[Proposal]:
        """Each token has the most votes, among the answers that agree with those before it."""
        matches = {place: self._match(tokens, place) for place in self._places(scope, tokens)}
        proposals: list[Proposal] = []
        while len(proposals) < most:
            ahead = {p: t for p in matches if (t := self._at(p + len(proposals))) != _GAP}
            if not ahead:
                break
            votes = Counter[int]()
            for place, token in ahead.items():
                votes[token] += matches[place] + len(proposals)
            # The longer the matches and the more of them, the less room for something new.
            whole = votes.total() + 2 * _GRAM
            (best, count), *others = votes.most_common(1 + _RUNNERS_UP)
            runners_up = tuple((token, theirs / whole) for token, theirs in others)
            proposals.append(Proposal(best, count / whole, runners_up=runners_up))
            matches = {place: matches[place] for place, token in ahead.items() if token == best}
        return proposals

    def _append(self, token: int) -> int:
        slot = self._end % self._size
        self._tokens[slot] = token
        self._end += 1
        return slot

    def _at(self, place: int) -> int:
        return self._tokens[place % self._size]

    def _places(self, scope: str, tokens: list[int]) -> list[int]:
        key = hash((scope, *tokens[-_GRAM:]))
        place, places = self._latest[key % self._size], []
        for _ in range(2 * _PLACES):  # Other keys share the slot.
            if place < max(0, self._end - self._size + _LONGEST_MATCH):
                break
            if self._keys[place % self._size] == key:
                places.append(place)
            place = self._earlier[place % self._size]
        return places[:_PLACES]

    def _match(self, tokens: list[int], place: int) -> int:
        most = min(_LONGEST_MATCH, len(tokens))
        return next((n for n in range(most) if self._at(place - 1 - n) != tokens[-1 - n]), most)

"""Drafters that copy: they find the latest tokens in a text, and propose what followed there."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import DrafterInputs, DraftPolicy, Verify
from specrouter.speculation.driver import Work

_SIZES = (8, 3, 2, 1)  # The n-grams looked for. The longest that is found supplies the candidates.
_CANDIDATES = 4  # The latest places of that n-gram.
LONGEST_MATCH = 40  # A longer one is hardly surer, and takes longer to measure.


# Given the request's tokens, it proposes at most this many more.
Copier = Callable[[list[int], int], list[Proposal]]


class LookupDrafter:
    def __init__(self, copier: Copier | None, inputs: DrafterInputs) -> None:
        self._copier = copier  # None if the request gives it nothing to copy from.
        self._transcript = inputs.transcript
        self._constraint = inputs.sampler.constraint
        self._end_tokens = inputs.sampler.end_tokens
        self._offered: list[Proposal] | None = None

    @classmethod
    def of_own_text(cls, inputs: DrafterInputs) -> "LookupDrafter":
        return cls._of(Lookup(), inputs)

    @classmethod
    def of_prediction(cls, inputs: DrafterInputs) -> "LookupDrafter":
        if not inputs.prediction:
            return cls(None, inputs)
        return cls._of(Lookup.of_prediction(inputs.prompt, inputs.prediction), inputs)

    @classmethod
    def of_archive(cls, inputs: DrafterInputs) -> "LookupDrafter":
        archive, scope = inputs.archive, inputs.transcript.text.scope
        return cls(
            partial(archive.follow, scope) if archive and scope is not None else None, inputs
        )

    @classmethod
    def _of(cls, lookup: "Lookup", inputs: DrafterInputs) -> "LookupDrafter":
        transcript = inputs.transcript
        return cls(lambda tokens, most: lookup.propose(tokens, transcript.committed, most), inputs)

    def lag(self, growth: int) -> int | None:
        return None

    def offer(self, most: int) -> list[Proposal] | None:
        self._offered = self._copy(most) if self._copier else None
        return self._offered

    def propose(
        self, most: int, verify: Verify, policy: DraftPolicy | None
    ) -> Work[list[Proposal]]:
        yield from ()  # It needs no pass.
        copied = self._copy(most)
        self._transcript.extend(proposal.token for proposal in copied)
        return copied

    def accept(self) -> list[Proposal] | None:
        offered, self._offered = self._offered, None
        return offered

    def _copy(self, most: int) -> list[Proposal]:
        """Under a grammar: the tokens that it forces, and then a copy as far as it allows one."""
        tokens, constraint = self._transcript.tokens, self._constraint
        if not self._copier:
            return []
        if not constraint:
            return self._before_end(self._copier(tokens, most))
        forced = constraint.forced(tokens, most)
        self._transcript.extend(proposal.token for proposal in forced)
        try:
            copied = self._before_end(self._copier(tokens, most - len(forced)))
            return forced + constraint.trim(tokens, copied)
        finally:
            self._transcript.rollback(len(tokens) - len(forced))

    def _before_end(self, copied: list[Proposal]) -> list[Proposal]:
        """A copy of an earlier answer runs on into the next turn, which can never be accepted. The
        end token needs no row either, since the row before it gives it."""
        return list(takewhile(lambda proposal: proposal.token not in self._end_tokens, copied))


class Lookup:
    """Copies from the request's own tokens or, given a `text`, from that.

    It searches a string that has a character for each token. An index would take a long
    prompt tens of milliseconds to build, for each choice, while every stream waits.
    """

    def __init__(self, text: list[int] | None = None) -> None:
        self._text = text
        self._spelt = ""

    @classmethod
    def of_prediction(cls, prompt: list[int], prediction: list[int]) -> "Lookup":
        """The prediction follows the prompt's end, so that it matches from its first token."""
        return cls(prompt[-LONGEST_MATCH:] + prediction)

    def propose(self, tokens: list[int], committed: int, most: int) -> list[Proposal]:
        text = tokens if self._text is None else self._text
        end = committed if self._text is None else len(text)
        matched, place = self.find(tokens, text, end)
        if not matched:
            return []
        copied = text[place : place + most]
        if self._text is None and copied:  # A copy that runs into its own start repeats.
            copied = (copied * -(-most // len(copied)))[:most]
        # Each accepted token lengthens the match, and a longer match is likelier to go on.
        return [Proposal(t, (matched + i) / (matched + i + 4)) for i, t in enumerate(copied)]

    def find(self, tokens: list[int], text: list[int], end: int) -> tuple[int, int]:
        """The longest match for the end of `tokens` in `text[:end]`, which never changes: its
        length, or 0, and the place of the token that follows it."""
        self._spelt += "".join(map(chr, text[len(self._spelt) : end]))
        found = (self._places(tokens[-size:], max(0, end - 1)) for size in _SIZES)
        places = next(filter(None, found), ())
        return max(((_match(tokens, text, place), place) for place in places), default=(0, 0))

    def _places(self, gram: list[int], end: int) -> list[int]:
        """Where the tokens lie that last followed this n-gram, up to `end`."""
        sought, places = "".join(map(chr, gram)), list[int]()
        while len(places) < _CANDIDATES and (start := self._spelt.rfind(sought, 0, end)) >= 0:
            places.append(start + len(gram))
            end = places[-1] - 1
        return places


def _match(tokens: list[int], text: list[int], place: int) -> int:
    """How many tokens before `place` equal the end of `tokens`."""
    most = min(LONGEST_MATCH, place, len(tokens))
    return next((n for n in range(most) if text[place - 1 - n] != tokens[-1 - n]), most)

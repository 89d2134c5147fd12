"""Names that mean the same in every pool."""

from typing import NamedTuple

NGRAM = "ngram"
PREDICTION = "prediction"
ARCHIVE = "archive"  # A model may take this name, and its pool then has no such lookup.
RESERVED = (NGRAM, PREDICTION)  # No model may take these.

# A drafter's excerpt of a long text starts with this many of its first tokens, which draw much of
# any model's attention. They are whole KV pages.
OPENING = 32

Chain = tuple[str, ...]  # Cheapest first, the target last.

Path = tuple[int, tuple[int, ...]]  # A place in a draft, and tokens in place of its own from there.


class Row(NamedTuple):
    """A drafted token that the level above could verify."""

    chance: float  # That it is reached and accepted.
    place: int  # In the draft.
    path: tuple[int, ...] = ()  # Up to this token, if it leaves the draft there for a runner-up.


class TextView(NamedTuple):
    """How much of a request's text a model reads, and how far behind it is."""

    skipped: int  # The tokens that it leaves out, after the opening.
    length: int  # The tokens of its own text.
    lag: int  # The rows that its next pass must compute.

"""Names that mean the same in every pool."""

from typing import NamedTuple

NGRAM = "ngram"
PREDICTION = "prediction"
ARCHIVE = "archive"  # A model may take this name, and its pool then has no such lookup.
RESERVED = (NGRAM, PREDICTION)  # No model may take these.

Chain = tuple[str, ...]  # Cheapest first, the target last.

Path = tuple[int, tuple[int, ...]]  # A place in a draft, and tokens in place of its own from there.


class Row(NamedTuple):
    """A drafted token that the level above could verify."""

    chance: float  # That it is reached and accepted.
    place: int  # In the draft.
    path: tuple[int, ...] = ()  # Up to this token, if it leaves the draft there for a runner-up.

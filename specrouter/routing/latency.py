"""A model's time for one pass, by rows and by context."""

import math
from bisect import bisect
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[np.float64]

# Time by rows is a staircase: flat while memory is the limit, with a step at each register tile.
# Tiles hold 6 or 12 rows, so a seventh or a thirteenth can cost half as much as the whole pass.
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 32, 128, 512)

_LEVEL_RATE = 0.08  # The share of an error that moves the whole curve.
_SHAPE_RATE = 0.08  # The share that moves only the terms that took part.
_CONTEXT_RATE = 0.2  # The same for the terms of context, which start as estimates.
_LARGEST_ERROR = 0.5  # In log space. One stall must not rewrite the curve.


class PassSize(NamedTuple):
    """The size of a pass."""

    rows: int
    context: float = 0  # Positions whose KV is read, summed over sequences.
    scores: float = 0  # Rows × positions, summed over sequences.
    drafts: int = 0  # Of a head: those that begin in this pass.


@dataclass
class Latency:
    """Milliseconds: the time for the rows, plus reading the context, plus attending to it."""

    by_rows: list[float]  # At each of ROWS, never falling.
    per_context: float = 0.0
    per_score: float = 0.0
    per_draft: float = 0.0  # Of a head that fills in a whole block when a draft begins.

    def predict(
        self,
        rows: Numbers | int,
        context: Numbers | float = 0,
        scores: Numbers | float = 0,
        drafts: int = 0,
    ) -> Numbers:
        if isinstance(rows, int):  # Each pass asks for this, and numpy is slow with one number.
            below, past = _place(rows)
            base: Numbers | float = (1 - past) * self.by_rows[below] + past * self.by_rows[
                below + 1
            ]
            base *= max(1, rows / ROWS[-1])
        else:
            base = np.interp(rows, ROWS, self.by_rows) * np.maximum(1, rows / ROWS[-1])
        base += self.per_draft * drafts
        return np.asarray(base + self.per_context * context + self.per_score * scores)

    def observe(self, shape: PassSize, ms: float) -> float:
        """Moves towards a measured pass. Returns the error, as log(measured ÷ predicted)."""
        predicted = float(self.predict(*shape))
        error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, math.log(ms / predicted)))

        def factor(part: float, rate: float = _SHAPE_RATE) -> float:
            return math.exp(error * (_LEVEL_RATE + rate * math.sqrt(part / predicted)))

        place = sum(_place(shape.rows))
        nearest, base = round(place), float(self.predict(shape.rows))
        curve = [t * factor(base * max(0, 1 - abs(i - place))) for i, t in enumerate(self.by_rows)]
        self.by_rows = [
            (min if i < nearest else max)(t, curve[nearest]) for i, t in enumerate(curve)
        ]
        self.per_context *= factor(self.per_context * shape.context, _CONTEXT_RATE)
        self.per_score *= factor(self.per_score * shape.scores, _CONTEXT_RATE)
        self.per_draft *= factor(self.per_draft * shape.drafts)
        return error


def _place(rows: int) -> tuple[int, float]:
    """The index in ROWS that these rows have reached, and how far they are towards the next."""
    below = min(bisect(ROWS, rows), len(ROWS) - 1) - 1
    return below, min(1, (rows - ROWS[below]) / (ROWS[below + 1] - ROWS[below]))

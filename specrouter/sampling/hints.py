"""Mixes tokens that were found elsewhere into a drafter's distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specrouter.models.arrays import beside, namespace, peak
from specrouter.models.executor import Array


class Hint(NamedTuple):
    row: int
    token: int
    log_odds: float  # The weight that it gains, against that of the row's likeliest token.


def with_hints(logits: Array, hints: Sequence[Hint]) -> Array:
    """A hinted token then becomes the drafter's choice or a runner-up, as any other would."""
    if not hints:
        return logits
    rows, tokens, log_odds = zip(*hints, strict=True)
    rows, tokens = beside(np.array(rows), logits), beside(np.array(tokens), logits)
    gained = peak(logits[rows])[:, 0] + beside(np.array(log_odds, np.float32), logits)
    logits = logits + 0  # A copy.
    with np.errstate(invalid="ignore"):  # Logits that are not finite are reported when drawn.
        logits[rows, tokens] = namespace(logits).logaddexp(logits[rows, tokens], gained)
    return logits

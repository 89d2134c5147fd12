"""Decides which loaded model makes way for another. It reads no clock and changes nothing."""

from collections.abc import Collection
from typing import NamedTuple


class Resident(NamedTuple):
    name: str
    generates: bool  # Only these count towards --max-loaded.
    requests: int
    last_used: float


def next_to_go(
    residents: Collection[Resident], most_generating: int | None, memory_is_short: bool
) -> Resident | None:
    """`most_generating` is how many pools may stay. One that still has requests is chosen only if
    no idle one will do, and must be waited for."""
    pools = [each for each in residents if each.generates]
    if most_generating is not None and len(pools) > most_generating:
        candidates: Collection[Resident] = pools
    else:
        candidates = residents if memory_is_short else ()
    return min(candidates, key=lambda each: (each.requests > 0, each.last_used), default=None)

"""Prompts in equal numbers of each kind, and ratios with their intervals."""

from collections.abc import Sequence
from pathlib import Path

from specrouter.bench.summary import rate_ratio
from specrouter.bench.workload import draw
from specrouter.profiling.prompts import read_prompts
from specrouter.profiling.samples import Sample


def by_kind(path: Path, each: int, seed: int) -> list[Sample]:
    """`each` prompts of Spec-Bench's six kinds."""
    return draw(read_prompts(path), 6 * each, seed)


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The ratio of the sums of paired times, with its 95% interval."""
    value, *interval = rate_ratio([(1, s) for s in below], [(1, s) for s in above]) or [0]
    return f"{value:.2f}" + (" ({:.2f}–{:.2f})".format(*interval) if interval else "")

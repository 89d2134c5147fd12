"""Prompts in equal numbers of each kind, and ratios with their intervals."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specrouter.engine.prompts import Sample, read_prompts

# Spec-Bench's other categories are all MT-Bench conversations.
_KINDS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def by_kind(path: Path, each: int, seed: int) -> list[Sample]:
    """`each` prompts of every kind, drawn at random, with the kinds taking turns."""
    kinds: dict[str, list[Sample]] = {}
    for sample in read_prompts(path):
        kind = sample.category if sample.category in _KINDS else "conversation"
        kinds.setdefault(kind, []).append(Sample(sample.messages, kind))
    rng = np.random.default_rng(seed)
    drawn = [[group[i] for i in rng.permutation(len(group))[:each]] for group in kinds.values()]
    return [sample for turn in zip(*drawn, strict=False) for sample in turn]


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The ratio of the sums, with a 95% interval from resampling the pairs."""
    a, b = np.array(above), np.array(below)
    if len(a) < 2:
        return f"{a.sum() / b.sum():.2f}"
    picks = np.random.default_rng(0).integers(len(a), size=(4000, len(a)))
    low, high = np.percentile(a[picks].sum(axis=1) / b[picks].sum(axis=1), [2.5, 97.5])
    return f"{a.sum() / b.sum():.2f} ({low:.2f}–{high:.2f})"

"""The check, at load, that an executor computes what stock transformers does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.arrays import to_host
from specrouter.models.executor import PAGE_SIZE, Array, Span
from specrouter.models.sources.source import Source

PAGES = [2, 0, 1]  # Those that a check writes to. Out of order, as a request's are.
_TOKENS = 40  # So that the verification crosses from the second page into the third.
# How far logits may lie from stock's, relative to their spread, by the coarser of two precisions.
# Wrong weights, positions or state put them about 1 apart.
_TOLERANCES = {
    "float32": 0.02,
    "float16": 0.1,
    "bfloat16": 0.2,
    "int8": 0.3,
    "int6": 0.5,
    "int4": 0.9,
}


class BrokenWeights(SetupError):
    """A model gives NaN or infinity whatever runs it."""


def stock_logits(model: Any, source: Source) -> Array:
    """What a transformers model gives for the rows that `our_logits` returns."""
    import torch

    tokens, kept = _tokens(source)
    with torch.inference_mode():
        given = torch.tensor([tokens], device=model.get_input_embeddings().weight.device)
        logits = model(given, use_cache=False).logits[0, kept:].float().cpu().numpy()
    if np.isfinite(logits).all():
        return logits
    for name in source.tensors:
        if not source.quantised and not np.isfinite(source.floats(name)).all():
            raise BrokenWeights(f"its tensor {name} holds NaN or infinity; download it again")
    raise BrokenWeights(f"its numbers overflow in {model.dtype}; give it another dtype")


def our_logits(forward: Callable[[Sequence[Span]], Array], source: Source) -> Array:
    """A prompt with a wrong end, a rollback, a verification and a single row."""

    def run(tokens: list[int], start: int, wanted: int) -> Array:
        places = list(range(start, start + len(tokens)))
        slots = [PAGES[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in places]
        pages = PAGES[: places[-1] // PAGE_SIZE + 1]
        return to_host([forward([Span(tokens, places, slots, pages, wanted)])])[0]

    tokens, kept = _tokens(source)
    run((tokens[:kept] + tokens[:3])[: len(tokens)], 0, 0)
    verified = run(tokens[kept:-1], kept, len(tokens) - 1 - kept)
    return np.concatenate([verified, run(tokens[-1:], len(tokens) - 1, 1)])


def agree(ours: Array, expected: Array, precision: str) -> bool:
    error = (ours - expected).std(axis=1) / expected.std(axis=1)
    return bool(error.mean() < _TOLERANCES[precision])


def _tokens(source: Source) -> tuple[list[int], int]:
    """Low ids, on which models are steadiest, and how many of them are the prompt."""
    count = max(2, min(_TOKENS, source.architecture.context))
    common = min(source.architecture.vocabulary, 2000)
    return [common * (place + 2) // (count + 2) for place in range(count)], 3 * (count - 1) // 4

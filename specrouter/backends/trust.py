"""The check, at load, that an executor computes what stock transformers does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.arrays import to_host
from specrouter.models.executor import Array, Span

_TOKENS, _KEPT = 12, 7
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


def stock_logits(model: Any, vocabulary: int) -> Array:
    """What a transformers model gives for the rows that `our_logits` returns."""
    import torch

    with torch.inference_mode():
        tokens = torch.tensor([_tokens(vocabulary)], device=model.device)
        logits = model(tokens, use_cache=False).logits[0, _KEPT:].float().cpu().numpy()
    if np.isfinite(logits).all():
        return logits
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise BrokenWeights(f"its tensor {name} holds NaN or infinity; download it again")
    raise BrokenWeights(f"its numbers overflow in {model.dtype}; give it another dtype")


def our_logits(forward: Callable[[Sequence[Span]], Array], vocabulary: int) -> Array:
    """A prompt with a wrong end, a rollback, a verification and a single row, all in page 0."""

    def run(tokens: list[int], start: int, wanted: int) -> Array:
        places = list(range(start, start + len(tokens)))
        return to_host([forward([Span(tokens, places, places, [0], wanted)])])[0]

    tokens = _tokens(vocabulary)
    run(tokens[:_KEPT] + tokens[:3], 0, 0)
    verified = run(tokens[_KEPT:-1], _KEPT, _TOKENS - 1 - _KEPT)
    return np.concatenate([verified, run(tokens[-1:], _TOKENS - 1, 1)])


def agree(ours: Array, expected: Array, precision: str) -> bool:
    error = (ours - expected).std(axis=1) / expected.std(axis=1)
    return bool(error.mean() < _TOLERANCES[precision])


def _tokens(vocabulary: int) -> list[int]:
    """Low ids, which are common tokens: models are steadiest on those."""
    return [min(vocabulary, 2000) * (place + 2) // (_TOKENS + 2) for place in range(_TOKENS)]

"""The checks, at load, that an executor computes what stock transformers does, and always alike."""

import math
from collections.abc import Callable, Container, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.arrays import to_host
from specrouter.models.executor import PAGE_SIZE, Array, Local, Span
from specrouter.models.sources.source import Source

_PAGES = [2, 0, 1, 4, 3]  # Those that a check writes to. Out of order, as a request's are.
_FORK = len(_PAGES)
SHORT = 40  # Tokens, so that the verification crosses from the second page into the third.
LONG = (
    80  # So that it crosses a split of the GPU's attention, and overfills a product's small tile.
)
# How far logits may lie from stock's, relative to their spread, by the coarser of two precisions.
# Wrong weights, positions or state put them about 1 apart. Rounding weights to int4 can alone put
# them 0.5 apart, so stock is given the same rounded weights.
_TOLERANCES = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.2, "int8": 0.3}
_ROUNDING = 0.2  # How far a weight may move, relative to the largest. int4's step is an eighth.
_UNDERFLOW = 1e-5  # Smaller weights may be lost, since scales are float16.
_ROWS = 1024  # Of a matrix, widened at a time.
_MOST_PARAMETERS = 2e9  # transformers takes seconds for each billion, on one core.


Forward = Callable[[Sequence[Span]], Array]


def pages_needed(backend: str) -> int:
    return _FORK + 1 if backend == "triton" else -(-SHORT // PAGE_SIZE)


def layers_to_compare(source: Source) -> int:
    """All of a small model's. Of a large one's, the first few, with at least one of each kind."""
    layers = source.architecture.layers
    affordable = math.ceil(len(layers) * min(1, _MOST_PARAMETERS / source.parameters))
    return max(affordable, *(layers.index(layer) + 1 for layer in layers))


class BrokenWeights(SetupError):
    """A model gives NaN or infinity whatever runs it."""


class BadRounding(Exception):
    """Quantising has changed a weight by more than rounding can."""


def stock_logits(model: Any, source: Source, count: int = SHORT) -> Array:
    """What a transformers model gives for the rows that `our_logits` returns."""
    import torch

    tokens, kept = _tokens(source, count)
    with torch.inference_mode():
        given = torch.tensor([tokens], device=model.get_input_embeddings().weight.device)
        logits = model(given, use_cache=False).logits[0, kept:].float().cpu().numpy()
    if np.isfinite(logits).all():
        return logits
    if not source.quantised:
        is_finite(source)
    raise BrokenWeights(f"its numbers overflow in {model.dtype}; give it another dtype")


def rounded_weights(rounding: Callable[[str, Array], Array], module: str, rows: Array) -> Array:
    """For stock to use. It then shares any fault of the quantiser, so that is looked for here."""
    largest = np.abs(rows).max()
    if not np.isfinite(largest):  # Rounding would hide it from `stock_logits`.
        return rows
    rounded = rounding(module, rows)
    if not np.abs(rounded - rows).max() <= _ROUNDING * largest + _UNDERFLOW:
        raise BadRounding(f"its quantised {module} is far from the file's")
    return rounded


def is_finite(source: Source, known: Container[str] = ()) -> bool:
    """A failure is raised, so that it is never remembered. Quantising would hide it."""
    for name in (name for name in source.tensors if name not in known):
        parts, tensor = [slice(None)], source.tensor(name)
        if len(tensor.shape) > 1:  # A large table may not fit in memory as float32.
            parts = [slice(first, first + _ROWS) for first in range(0, tensor.shape[0], _ROWS)]
        if not all(np.isfinite(source.floats(name, rows)).all() for rows in parts):
            raise BrokenWeights(f"its tensor {name} holds NaN or infinity; download it again")
    return True


def our_logits(forward: Forward, source: Source, count: int = SHORT) -> Array:
    """A prompt with a wrong end, a rollback, a verification and a single row."""
    tokens, kept = _tokens(source, count)
    _run(forward, _span((tokens[:kept] + tokens[:3])[: len(tokens)], 0, 0))
    verified = _run(forward, _span(tokens[:-1], kept))
    return np.concatenate([verified, _run(forward, _span(tokens, len(tokens) - 1))])


def whole_logits(forward: Forward, source: Source) -> Array:
    """The rows that `pieced_logits` returns, from a single pass."""
    tokens, kept = _tokens(source, LONG)
    return _run(forward, _span(tokens, 0, len(tokens) - kept))


def pieced_logits(forward: Forward, source: Source, recurrent: bool) -> Array:
    """After a prompt with a wrong end: one row, a few, and the rest with the last two on a fork.
    A recurrent model goes on from a state."""
    tokens, kept = _tokens(source, LONG)
    last, base = len(tokens) - 1, kept // PAGE_SIZE * PAGE_SIZE * recurrent
    prompt = _span(tokens[:kept] + tokens[: len(tokens) - kept], 0, 0)
    _run(forward, prompt._replace(local=Local(_PAGES, into=0 if base else -1, until=base)))

    def going_on(span: Span) -> Span:
        return span._replace(local=Local(span.pages, span.fork, 0 if base else -1, base))

    turn = max(kept, last - 1, last // PAGE_SIZE * PAGE_SIZE)
    ends = sorted({kept, min(kept + 1, turn), max(kept, turn - 7), turn})
    pieces = [[going_on(_span(tokens[:end], start))] for start, end in pairwise(ends)] or [[]]
    pages = [*_PAGES[: last // PAGE_SIZE], _FORK]
    fork = _span(tokens, turn, pages=pages)._replace(fork=_PAGES[last // PAGE_SIZE])
    pieces[-1].append(going_on(fork))
    return np.concatenate([_run(forward, *spans) for spans in pieces])


def agree(ours: Array, expected: Array, precision: str) -> bool:
    error = (ours - expected).std(axis=1) / expected.std(axis=1)
    return bool(error.mean() < _TOLERANCES[precision])


def _span(
    tokens: list[int], start: int, wanted: int | None = None, pages: list[int] = _PAGES
) -> Span:
    """Of the tokens from `start` on."""
    places = list(range(start, len(tokens)))
    slots = [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in places]
    used = pages[: (len(tokens) - 1) // PAGE_SIZE + 1]
    return Span(tokens[start:], places, slots, used, len(places) if wanted is None else wanted)


def _run(forward: Forward, *spans: Span) -> Array:
    return to_host([forward(spans)])[0]


def _tokens(source: Source, most: int) -> tuple[list[int], int]:
    """Low ids, on which models are steadiest, and how many of them are the prompt."""
    count = max(2, min(most, source.architecture.context))
    common = min(source.architecture.vocabulary, 2000)
    return [common * (place + 2) // (count + 2) for place in range(count)], 3 * (count - 1) // 4

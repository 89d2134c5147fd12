"""Runs a request's inputs through an embedder or a reranker, a batch at a time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException
from starlette.requests import Request

from specrouter.backends.embedder import Embedder, Input, batches_of
from specrouter.errors import EngineError, RequestError

T = TypeVar("T")

MAX_INPUTS = 2048  # As in OpenAI's API.
_MEASURED_AT_ONCE = 32


class Computed(NamedTuple):
    results: NDArray[np.float32]  # [input, width] or [input]
    tokens: int
    warnings: list[str]


async def on_worker(embedder: Embedder, work: Callable[..., T], *arguments: Any) -> T:
    if embedder.stopped:
        raise EngineError(str(embedder.stopped))
    return await asyncio.wrap_future(embedder.worker.submit(work, *arguments))


async def compute(
    embedder: Embedder, inputs: Sequence[Input], http: Request, param: str, truncates: bool = True
) -> Computed:
    """`param` is the field that holds the inputs."""
    given, context = inputs, embedder.context
    inputs, lengths = list[Input](), list[int]()
    for first in range(0, len(given), _MEASURED_AT_ONCE):
        some = given[first : first + _MEASURED_AT_ONCE]
        clipped, counts = await on_worker(embedder, embedder.measured, some)
        inputs += clipped
        lengths += counts
    warnings = []
    if long := [index for index, length in enumerate(lengths) if length > context]:
        problem = f"{len(long)} of {len(inputs)} (first, number {long[0]}) pass {context} tokens"
        if not truncates:
            message = f"{param}: {problem}, which is the model's context; split them"
            raise RequestError(message, param, "context_length_exceeded")
        warnings.append(f"{param}: {problem}, and the model read only that many")
    rows: dict[int, Any] = {}
    for batch in batches_of(lengths):
        if await http.is_disconnected():
            raise HTTPException(499)
        results = await on_worker(embedder, embedder.run, [inputs[index] for index in batch])
        rows |= dict(zip(batch, results, strict=True))
    stacked = np.stack([rows[index] for index in range(len(inputs))])
    if not np.isfinite(stacked).all():
        raise EngineError("the model's numbers overflow; use weights in float32")
    return Computed(stacked, sum(min(length, context) for length in lengths), warnings)


def shortened(vectors: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """A vector that is cut gets a length of 1."""
    width = vectors.shape[1]
    if dimensions and dimensions > width:
        raise RequestError(f"dimensions must be at most {width} for this model", "dimensions")
    return normalised(vectors[:, :dimensions]) if dimensions and dimensions < width else vectors


def normalised(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)

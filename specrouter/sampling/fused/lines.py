"""Describes all that a pass must draw in one table, which reaches the device in one copy.

A line asks for the greatest scores of one row of logits. A draw has one for each of its rows, and
logprobs have another, with no settings.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrouter.node import Node
from specrouter.sampling.sampler import Sampler

_Words = NDArray[np.int32]


class Line(NamedTuple):
    source: int  # The row of logits.
    ranks: int  # How many of the greatest to give.
    given: int = -1  # The token whose logit to give too, if not the greatest's.
    top_k: int = 0
    mask: int = -1  # Where in the extras a bit for each token says whether it is allowed.
    edits: int = 0  # Where in the extras its edits start,
    edited: int = 0  # and how many there are.
    key_low: int = 0  # Of the noise.
    key_high: int = 0
    temperature: float = 0.0  # With 0, there are no filters and no noise.
    top_p: float = 1.0
    floor: float = -math.inf  # The log of min-p.
    repetition: float = 1.0


class Edit(NamedTuple):
    """The words of one token's change. The kernel makes them in this order."""

    token: int
    bias: float
    repeated: int
    penalty: float


_LINE, _EDIT = (
    np.dtype([(name, np.int32 if kind is int else np.float32) for name, kind in types.items()])
    for types in (Line.__annotations__, Edit.__annotations__)
)


class Table:
    def __init__(self, vocabulary: int) -> None:
        self.lines: list[Line] = []
        self._vocabulary = vocabulary
        self._extras: list[_Words] = []
        self._size = 0

    def describe(
        self, source: int, ranks: int, sampler: Sampler, tokens: list[int], row: Node, key: int
    ) -> Line:
        """What `Sampler.scores` would do to this row."""
        s, allowed = sampler.sampling, sampler.allowed(tokens, row, self._vocabulary)
        line = Line(source, ranks, repetition=s.repetition_penalty)
        if allowed is not None:
            bits = np.packbits(allowed, bitorder="little")
            line = line._replace(mask=self._extra(np.pad(bits, (0, -len(bits) % 4))))
        if s.logit_bias or sampler.penalised:
            edits = _edits(sampler, tokens, row)
            line = line._replace(edits=self._extra(edits), edited=len(edits))
        if s.greedy:
            return line
        return line._replace(
            top_k=s.top_k if 0 < s.top_k < self._vocabulary else 0,
            key_low=(key + 2**31) % 2**32 - 2**31,
            key_high=key >> 32,
            temperature=s.temperature,
            top_p=s.top_p,
            floor=math.log(s.min_p) if s.min_p else -math.inf,
        )

    def words(self) -> _Words:
        """The lines, and then the extras."""
        return np.concatenate([np.array(self.lines, _LINE).view(np.int32), *self._extras])

    def _extra(self, array: np.ndarray) -> int:
        self._extras.append(array.view(np.int32))
        self._size += len(self._extras[-1])
        return self._size - len(self._extras[-1])


def _edits(sampler: Sampler, text: list[int], row: Node) -> np.ndarray:
    repeated, counted, penalties = sampler.penalties(text, row)
    tokens = np.concatenate([sampler.biased, repeated, counted])
    # A table by token gives each one edit, with no sort. Only the entries written are read.
    places = np.empty(tokens.max(initial=0) + 1, np.int64)
    places[tokens] = order = np.arange(len(tokens))
    tokens = tokens[places[tokens] == order]
    places[tokens] = order[: len(tokens)]
    edits = np.zeros(len(tokens), _EDIT)
    edits["token"] = tokens
    edits["bias"][places[sampler.biased]] = sampler.biases
    edits["repeated"][places[repeated]] = 1
    edits["penalty"][places[counted]] = penalties
    return edits

"""Finds a part's tensors in a checkpoint. Kernels trust their shapes, so each is checked here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from specrouter.models.sources.source import Source

Vector: TypeAlias = NDArray[np.float32]  # Flat. The gains of a norm that is not there are empty.


@dataclass(frozen=True)
class Tensors:
    """One part's. Matrices are given by their modules' names, for a back end to read and pack."""

    inputs: tuple[str, ...]  # They multiply the part's input, and their results lie side by side.
    output: str = ""  # It gives the part's result,
    gate: str = ""  # which the one output of this may scale, through a sigmoid.
    vectors: Mapping[str, Vector] = field(default_factory=dict)
    experts: Sequence["Tensors"] = ()


class Reader:
    """Takes names after a prefix. Raises ValueError if a tensor does not have its size."""

    def __init__(self, source: "Source", prefix: str = "", width: int = 0) -> None:
        self.width = width or source.architecture.width  # Of what a part reads and gives.
        self._source = source
        self._prefix = prefix

    def within(self, module: str) -> "Reader":
        return Reader(self._source, f"{self._prefix}{module}.", self.width)

    def of_width(self, width: int) -> "Reader":
        return Reader(self._source, self._prefix, width)

    def has(self, module: str) -> bool:
        return f"{self._prefix}{module}.weight" in self._source.tensors

    def matrices(self, modules: Iterable[str], outputs: int, inputs: int) -> tuple[str, ...]:
        """Their whole names. They have this many outputs together."""
        names, found = tuple(self._prefix + module for module in modules), 0
        for name in names:
            rows, *columns = self._source.tensor(f"{name}.weight").shape
            _expect(name, [rows, *columns], [rows, inputs])
            if bias := self._source.tensors.get(f"{name}.bias"):
                _expect(f"{name}.bias", bias.shape, [rows])
            found += rows
        _expect(names[0], found, outputs)
        return names

    def matrix(self, module: str, outputs: int, inputs: int) -> str:
        return self.matrices([module], outputs, inputs)[0]

    def vector(self, name: str, size: int) -> Vector:
        values = self._source.floats(self._prefix + name).ravel()
        _expect(self._prefix + name, len(values), size)
        return values

    def any_vector(self, name: str, size: int) -> Vector:
        """Empty if the checkpoint has none."""
        there = self._prefix + name in self._source.tensors
        return self.vector(name, size) if there else np.empty(0, np.float32)

    def convolution(self, module: str, channels: int, taps: int) -> Vector:
        """As [tap][channel]."""
        return self.vector(f"{module}.weight", channels * taps).reshape(-1, taps).T.ravel()

    def first_of(self, *modules: str) -> str:
        """The first that is there, or else the empty name."""
        return next(filter(self.has, modules), "")

    def gains(self, module: str, size: int) -> Vector:
        """Of an RMS norm, or of none if the name is empty."""
        if not module:
            return np.empty(0, np.float32)
        return self.vector(f"{module}.weight", size) + self._source.architecture.norm_offset


def _expect(name: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"{name} has the size {found}, and by the config should have {expected}")

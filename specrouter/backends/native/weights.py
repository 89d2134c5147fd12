"""A checkpoint's weights, packed for the native kernels as they are first asked for."""

from itertools import groupby

import numpy as np

from specrouter.backends.native import _core
from specrouter.models.executor import Array
from specrouter.models.sources.source import Source

Stack = list[_core.Matrix]  # One, or more if the file holds them in different types.


class Weights:
    def __init__(
        self, source: Source, quantization: str, cpu: _core.Cpu, parent: "Weights | None" = None
    ) -> None:
        """With a parent, they are made from its weights. Whatever stays the same is shared."""
        self.source = source
        self.quantization = quantization
        self.cpu = cpu
        self.stacks: dict[tuple[str, ...], Stack] = {}  # Those that rows are multiplied by.
        self._parent = parent
        self._whole: dict[str, _core.Matrix] = parent._whole if parent else {}

    def stack(self, *modules: str) -> Stack:
        """Their outputs, side by side."""
        if modules not in self.stacks:
            if self._parent:
                found, precision = self._parent.stack(*modules), self._parent.quantization
            elif modules[0] in self._whole:
                found, precision = [self._whole[modules[0]]], "none"
            else:
                alike = groupby(modules, lambda name: self.source.tensor(f"{name}.weight").dtype)
                found, precision = [self._pack(*group) for _, group in alike], "none"
            if self.quantization != precision:
                found = [matrix.quantise(_core.Format[self.quantization]) for matrix in found]
            self.stacks[modules] = found
        return self.stacks[modules]

    def matrix(self, module: str) -> _core.Matrix:
        return self.stack(module)[0]

    def whole(self, module: str) -> _core.Matrix:
        """As the file has it: a table of which a pass reads a few rows, or a router."""
        if module not in self._whole:
            self._whole[module] = self._pack(module)
        return self._whole[module]

    def rounded(self, module: str, rows: Array) -> Array:
        """Rows of a module's matrix, in float32, as `stack` has quantised them."""
        if self.quantization == "none" or not any(module in modules for modules in self.stacks):
            return rows
        stored = np.ascontiguousarray(rows).view(np.uint8)
        whole = _core.Matrix(self.cpu, [stored], "F32", [])
        return whole.quantise(_core.Format[self.quantization]).rows(list(range(len(rows))))

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.source.tensors

    def _pack(self, *modules: str) -> _core.Matrix:
        stored, kept = self.source.tensor(f"{modules[0]}.weight").dtype, _core.PACKED_BITS
        tensors = [self.source.rows(f"{module}.weight", kept) for module in modules]
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self.source.tensors]
        bias = [number for name in biases for number in self.source.floats(name).tolist()]
        return _core.Matrix(self.cpu, tensors, stored if stored in kept else "F32", bias)

"""A checkpoint's weights, packed for the native kernels as they are first asked for."""

from itertools import groupby

from specrouter.backends.native import _core
from specrouter.models.sources.source import BLOCKS, FLOATS, Source

FORMATS = FLOATS | {name: name.lower() for name in BLOCKS} | {"Q8_0": "int8", "Q4_0": "int4"}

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

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.source.tensors

    def _pack(self, *modules: str) -> _core.Matrix:
        stored = FORMATS.get(self.source.tensor(f"{modules[0]}.weight").dtype, "float32")
        parts = [self.source.rows(f"{module}.weight") for module in modules]
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self.source.tensors]
        bias = [number for name in biases for number in self.source.floats(name).tolist()]
        return _core.Matrix(self.cpu, parts, _core.Format[stored], bias)

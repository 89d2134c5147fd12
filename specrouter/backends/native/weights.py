"""A checkpoint's weights, packed for the native kernels as they are first asked for."""

from collections.abc import Container
from itertools import groupby

import numpy as np

from specrouter.backends.native import _core
from specrouter.backends.native.codebooks import load_codebook
from specrouter.models import machine
from specrouter.models.executor import Array
from specrouter.models.sources.source import Source

Stack = list[_core.Matrix]  # One, or more if the file holds them in different types.


class Weights:
    def __init__(
        self,
        source: Source,
        quantization: str,
        cpu: _core.Cpu,
        parent: "Weights | None" = None,
        compact: Container[str] = (),
    ) -> None:
        """With a parent, they are made from its weights. Whatever stays the same is shared.
        `compact` has the tensors that stay in the file's own blocks."""
        self.source = source
        self.quantization = quantization
        self.cpu = cpu
        self.stacks: dict[tuple[str, ...], Stack] = {}  # Those that rows are multiplied by.
        self._parent = parent
        self._compact = compact
        nodes = machine.numa_nodes()
        self._arena = _core.Arena(nodes if len(nodes) > 1 else [])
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
                # The arena never takes memory back, so it gets only what will be kept.
                arena = self._arena if self.quantization == "none" else None
                found, precision = [self._pack(arena, *group) for _, group in alike], "none"
            if self.quantization != precision:
                found = [m.quantise(_core.Format[self.quantization], self._arena) for m in found]
            self.stacks[modules] = found
        return self.stacks[modules]

    def matrix(self, module: str) -> _core.Matrix:
        return self.stack(module)[0]

    def whole(self, module: str) -> _core.Matrix:
        """As the file has it: a table of which a pass reads a few rows, or a router."""
        if module not in self._whole:
            self._whole[module] = self._pack(self._arena, module)
        return self._whole[module]

    def rounded(self, module: str, rows: Array) -> Array:
        """Rows of a module's matrix, in float32, as `stack` has quantised them."""
        if self.quantization == "none" or not any(module in modules for modules in self.stacks):
            return rows
        stored = np.ascontiguousarray(rows).view(np.uint8)
        whole = _core.Matrix(self.cpu, [stored], "F32", [])
        return whole.quantise(_core.Format[self.quantization]).rows(list(range(len(rows))))

    def known_finite(self) -> set[str]:
        """The tensors that a product shows to hold no NaN. A whole pass would hide any, when it
        rounds a row to integers."""
        stacks = self.stacks | {(module,): [matrix] for module, matrix in self._whole.items()}
        names = set[str]()
        for modules, stack in stacks.items():
            ones = [1.0] * self.source.tensor(f"{modules[0]}.weight").shape[-1]
            if all(np.isfinite(matrix.product(ones)).all() for matrix in stack):
                names.update(f"{module}.weight" for module in modules)
        return names

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.source.tensors

    def _pack(self, arena: _core.Arena | None, *modules: str) -> _core.Matrix:
        names, kept = [f"{module}.weight" for module in modules], _core.PACKED_BITS
        tensors = list(map(self.source.tensor, names))
        rows = [self.source.rows(name, kept) for name in names]
        dtype = tensors[0].dtype if tensors[0].dtype in kept else "F32"
        load_codebook(dtype)
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self.source.tensors]
        bias = [number for name in biases for number in self.source.floats(name).tolist()]
        scaled = tensors if any(tensor.scale != 1 for tensor in tensors) else []
        scales = [tensor.scale for tensor in scaled for _ in range(tensor.shape[0])]
        return _core.Matrix(self.cpu, rows, dtype, bias, scales, names[0] in self._compact, arena)

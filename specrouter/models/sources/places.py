"""Where a matrix lies in a safetensors checkpoint, which may stack or join it with others."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrouter.models.architecture import Architecture
from specrouter.models.parts.feed_forward import Experts
from specrouter.models.sources.joined import pieces_of
from specrouter.models.sources.source import INTERLEAVING, Tensor, stacked_kinds

MXFP4 = "MXFP4"
_BLOCK = 32  # Weights that share a scale in that type, two to a byte.


class Place(NamedTuple):
    file: Path
    name: str
    expert: int | None = None
    outputs: slice | NDArray[np.intp] = slice(None)
    transposed: bool = False
    scales: "Place | None" = None  # With these, it holds the levels of MXFP4.

    def stored_bytes(self, rows: slice = slice(None)) -> NDArray[np.uint8]:
        """[output][byte]. MXFP4 comes in the blocks of a GGUF file: a scale, and then 16 bytes
        that pair each level with the 16th after it."""
        import torch

        stored = np.asarray(self._read(rows).view(torch.uint8))
        if not self.scales:
            return stored
        levels = np.stack([stored & 15, stored >> 4], axis=-1).reshape(*stored.shape[:2], 2, -1)
        paired = levels[:, :, 0] | levels[:, :, 1] << 4
        blocks = np.concatenate([self.scales.stored_bytes(rows)[..., None], paired], axis=-1)
        return blocks.reshape(len(blocks), -1)

    def floats(self, rows: slice) -> NDArray[np.float32]:
        """Always a copy: whoever keeps it must not depend on the file."""
        import torch

        if not self.scales:
            return np.asarray(self._read(rows).to(torch.float32, copy=True))
        import gguf

        return np.asarray(gguf.dequantize(self.stored_bytes(rows), gguf.GGMLQuantizationType.MXFP4))

    def _read(self, rows: slice) -> Any:
        from safetensors import safe_open

        # Opened for each tensor, so that the file's pages never pile up in this process.
        with safe_open(self.file, "pt") as file:
            whole = file.get_slice(self.name)
            if not isinstance(self.outputs, slice):
                return whole[:][self.outputs[rows]]
            if self.expert is None:
                return whole[rows]
            stack = whole[self.expert]
            return (stack.T if self.transposed else stack)[self.outputs][rows].contiguous()


@dataclass
class Splitter:
    """Changes a checkpoint's two lists, so that each matrix has a name of its own in them."""

    tensors: dict[str, Tensor]
    places: dict[str, Place]

    def split(self, shape: Architecture, config: Any) -> None:
        """Raises ValueError if a stack of experts does not have its size."""
        for index, layer in enumerate(shape.layers):
            for part in (part for part in layer.parts if isinstance(part, Experts)):
                self._split_experts(f"model.layers.{index}.{part.each.module}", part, shape)
        for name in [name for name in self.tensors if ".linear_attn." in name]:
            whole, place = self.tensors[name], self.places[name]
            for piece, rows in pieces_of(config, name, whole.shape[0]).items():
                self.tensors.pop(name, None)
                self.tensors[piece] = replace(whole, shape=[len(rows), *whole.shape[1:]])
                self.places[piece] = place._replace(outputs=rows)

    def _split_experts(self, module: str, part: Experts, shape: Architecture) -> None:
        inner, width = part.each.inner, part.latent or shape.width
        by_turns = shape.family == INTERLEAVING
        first = self.tensors.get(f"{module}.gate_up_proj")
        turned = by_turns or bool(first and first.shape[1:] != [2 * inner, width])
        sizes = {"gate_up": [inner, width], "up": [inner, width], "down": [width, inner]}
        for kinds, size in sizes.items():
            stack = f"{module}.{kinds}_proj"
            for name, each in (
                (stack, size),
                (f"{stack}_blocks", size),
                (f"{stack}_bias", size[:1]),
            ):
                if name in self.tensors:
                    self._unstack(name, part.count, each, turned and name == stack, by_turns)

    def _unstack(
        self, name: str, count: int, size: list[int], turned: bool, by_turns: bool
    ) -> None:
        module, _, stack = name.rpartition(".")
        kinds, (outputs, *inputs), scales = stacked_kinds(stack), size, None
        if stack.endswith("_blocks"):
            shape = [count, len(kinds) * outputs, inputs[0] // _BLOCK]
            _, scales = self._take(name.removesuffix("blocks") + "scales", shape)
            tensor, place = self._take(name, [*shape, _BLOCK // 2])
            tensor = replace(tensor, dtype=MXFP4, bits=4 + 8 / _BLOCK)
        else:
            shape = [len(kinds) * outputs, *inputs]
            tensor, place = self._take(name, [count, *shape[:: -1 if turned else 1]])
        for expert in range(count):
            for i, kind in enumerate(kinds):
                rows = (
                    slice(i, None, len(kinds))
                    if by_turns
                    else slice(i * outputs, (i + 1) * outputs)
                )
                matrix = f"{module}.{expert}.{kind}_proj.{'weight' if inputs else 'bias'}"
                self.tensors[matrix] = replace(tensor, shape=size)
                own = scales and scales._replace(expert=expert, outputs=rows)
                self.places[matrix] = Place(*place[:2], expert, rows, turned, own)

    def _take(self, name: str, shape: list[int]) -> tuple[Tensor, Place]:
        if name not in self.tensors:
            raise ValueError(f"it lacks the tensor {name}; download it again")
        tensor, place = self.tensors.pop(name), self.places.pop(name)
        if tensor.shape != shape:
            raise ValueError(f"its tensor {place.name} is {tensor.shape}, and should be {shape}")
        return tensor, place

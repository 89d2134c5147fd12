"""What any format gives: an architecture, tensors and a tokenizer."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError
from specrouter.models.architecture import Architecture

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # Training changes every tensor, so any sample shows it.


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str  # As safetensors spells it: BF16, F16, F32, ...
    shape: list[int]


class Source(ABC):
    name: str  # As the user gave it.
    architecture: Architecture
    tensors: dict[str, Tensor]  # By transformers' names.
    quantised: bool

    @property
    @abstractmethod
    def config(self) -> Any:
        """transformers' own."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """transformers' own."""

    @property
    @abstractmethod
    def end_tokens(self) -> frozenset[int]: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the weights, without reading them all."""

    @abstractmethod
    def rows(self, name: str) -> NDArray[np.uint8]:
        """A matrix as it is stored: [output][byte]."""

    @abstractmethod
    def floats(self, name: str) -> NDArray[np.float32]: ...

    @abstractmethod
    def pretrained(self, **options: Any) -> Any:
        """What transformers' `from_pretrained` returns for it."""

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise SetupError(f"{self.name} lacks the tensor {name}; download it again")
        return self.tensors[name]

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @cached_property
    def expert_parameters(self) -> int:
        return sum(math.prod(t.shape) for name, t in self.tensors.items() if ".experts." in name)

    @property
    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in {t.file for t in self.tensors.values()})

    @property
    def dtype(self) -> str:
        """That of its floating-point weights."""
        floats = [tensor for tensor in self.tensors.values() if tensor.dtype in FLOATS]
        largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
        return FLOATS[largest.dtype if largest else "BF16"]


def sampled_digest(start: bytes, files: Iterable[Path]) -> str:
    digest = hashlib.sha256(start)
    for path in sorted(files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(_SAMPLES):
                file.seek(size * part // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]

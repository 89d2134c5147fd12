import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.models.executor import Span

PAGE_SIZE: int

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    int6 = 4
    int4 = 5

class Cpu:
    def __init__(self, threads: int, instruction_set: str, /) -> None: ...

class KvStore:
    def __init__(self, pages: int, layers: int, heads: int, dim: int, /) -> None: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, parts: Sequence[NDArray[np.uint8]], format: Format, bias: list[float], /
    ) -> None: ...
    def quantise(self, format: Format, /) -> Matrix: ...
    @property
    def bytes(self) -> int: ...
    def stream(self) -> int: ...

class Model:
    def __init__(
        self,
        cpu: Cpu,
        store: KvStore,
        embedding: Matrix,
        layers: Sequence[tuple[Any, ...]],  # Each a weights.Layer.
        final_norm: list[float],
        head: Matrix,
        frequencies: list[float],
        amplitude: float,
        epsilon: float,
        /,
    ) -> None: ...
    def forward(self, spans: Sequence[Span], /) -> NDArray[np.float32]: ...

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
    q4_1 = 6
    q5_0 = 7
    q5_1 = 8
    iq4_nl = 9
    q2_k = 10
    q3_k = 11
    q4_k = 12
    q5_k = 13
    q6_k = 14
    iq4_xs = 15

class Cpu:
    def __init__(self, threads: int, instruction_set: str, /) -> None: ...

class KvStore:
    def __init__(self, pages: int, layers: int, heads: int, dim: int, /) -> None: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, parts: Sequence[NDArray[np.uint8]], format: Format, bias: list[float], /
    ) -> None: ...
    def quantise(self, format: Format, /) -> Matrix: ...
    def product(self, rows: list[float], /) -> list[float]: ...
    def row(self, output: int, /) -> list[float]: ...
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

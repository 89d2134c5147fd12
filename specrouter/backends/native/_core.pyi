import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from specrouter.models.executor import Span

_Rows: TypeAlias = NDArray[np.float32]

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
    def __init__(self, pages: int, sizes: list[int], /) -> None: ...

class Stores:
    def __init__(self, far: KvStore, near: KvStore, states: KvStore, /) -> None: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, parts: Sequence[NDArray[np.uint8]], format: Format, bias: list[float], /
    ) -> None: ...
    def quantise(self, format: Format, /) -> Matrix: ...
    def product(self, rows: list[float], /) -> list[float]: ...
    def row(self, output: int, /) -> list[float]: ...
    def rows(self, outputs: list[int], /) -> _Rows: ...
    @property
    def bytes(self) -> int: ...
    def stream(self) -> int: ...

# The classes below are described in csrc/parts/parts.h, csrc/model.h and csrc/piecewise.h.

class Activation(enum.Enum):
    silu = 0
    gelu = 1

class SelfAttention:
    def __init__(
        self,
        *,
        inputs: list[Matrix],
        output: Matrix,
        heads: int,
        kv_heads: int,
        dim: int,
        made: int,
        layer: int,
        window: int,
        rope: int,
        scale: float,
        gated: bool,
        query_norm: list[float],
        key_norm: list[float],
        value_norm: list[float],
        growth: float,
        period: int,
    ) -> None: ...

class DeltaNet:
    def __init__(
        self,
        *,
        inputs: list[Matrix],
        output: Matrix,
        key_heads: int,
        heads: int,
        key_dim: int,
        dim: int,
        layer: int,
        convolution: list[float],
        decays: list[float],
        decay_biases: list[float],
        norm: list[float],
        tiled: bool,
    ) -> None: ...

class Mlp:
    def __init__(
        self, gate_up: list[Matrix], down: Matrix, activation: Activation, gated: bool, /
    ) -> None: ...

class Experts:
    def __init__(
        self,
        router: Matrix,
        router_norm: list[float],
        experts: list[Mlp],
        scales: list[float],
        chosen: int,
        normalised: bool,
        /,
    ) -> None: ...

class LayerInput:
    def __init__(
        self, gate: Matrix, output: Matrix, activation: Activation, layer: int, /
    ) -> None: ...

class Branch:
    def __init__(self, before: list[float], part: object, after: list[float], /) -> None: ...

class Block:
    def __init__(
        self, branches: list[Branch], after: list[float], scale: float, carry: float, /
    ) -> None: ...

class LayerInputs:
    def __init__(
        self,
        table: Matrix,
        projection: Matrix,
        norm: list[float],
        scale: float,
        projection_scale: float,
        /,
    ) -> None: ...

class Weights:
    def __init__(
        self,
        embedding: Matrix,
        embedding_scale: float,
        layer_inputs: LayerInputs | None,
        blocks: list[Block],
        final_norm: list[float],
        head: Matrix,
        logit_cap: float,
        /,
    ) -> None: ...

class Rope:
    def __init__(self, frequencies: list[float], amplitude: float, /) -> None: ...

class Tap:
    def __init__(self, block: int, norm: list[float], /) -> None: ...

class Model:
    def __init__(
        self, cpu: Cpu, stores: Stores, weights: Weights, ropes: list[Rope], epsilon: float, /
    ) -> None: ...
    def forward(self, spans: Sequence[Span], frequent: int, never: float, /) -> _Rows: ...
    def tapped(
        self, spans: Sequence[Span], frequent: int, never: float, taps: list[Tap], whole: bool, /
    ) -> tuple[_Rows, _Rows]: ...

class Piecewise:
    def __init__(
        self,
        cpu: Cpu,
        stores: Stores,
        ropes: list[Rope],
        epsilon: float,
        earliest: int,
        lead: int,
        /,
    ) -> None: ...
    def attend(self, part: SelfAttention, inputs: _Rows, spans: Sequence[Span], /) -> _Rows: ...
    def feed(self, part: Mlp | Experts, inputs: _Rows, /) -> _Rows: ...
    def multiply(
        self,
        matrix: Matrix,
        inputs: _Rows,
        texts: Sequence[Sequence[int]],
        frequent: int,
        never: float,
        /,
    ) -> _Rows: ...

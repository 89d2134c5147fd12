import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from specrouter.models.executor import Span
from specrouter.models.parts.tensors import Vector

_Rows: TypeAlias = NDArray[np.float32]

PAGE_SIZE: int
# The types that a file's weights may have, each with the bits of a weight once it is packed.
PACKED_BITS: dict[str, float]
CODEBOOK_TYPES: list[str]  # Those that cannot be read until `fill_codebook` has been called.

def instruction_sets() -> list[str]: ...
def fill_codebook(dtype: str, ranks: NDArray[np.uint8], /) -> None: ...

class Format(enum.Enum):  # Those that weights can be rounded to.
    int8 = 3
    int6 = 4
    int4 = 5

class LoopTimes:  # Described in csrc/threads.h.
    name: str
    threads: int
    task_us: list[float]

class Cpu:
    def __init__(self, threads: int, instruction_set: str, /) -> None: ...
    def simulate(self, threads: int, /) -> None: ...
    def take_times(self) -> list[LoopTimes]: ...

class KvType(enum.Enum):
    int16 = 0
    int8 = 1

def kv_head_bytes(type: KvType, dim: int, /) -> int: ...  # Of one head in one page.

class KvStore:
    def __init__(self, pages: int, layer_bytes: list[int], /) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    # A page, or a recurrent state, of all layers. Neither waits for a pass, nor holds the GIL.
    def read(self, page: int, /) -> bytes: ...
    def write(self, page: int, data: bytes | bytearray | memoryview, /) -> None: ...

class Stores:
    def __init__(
        self, global_: KvStore, local: KvStore, states: KvStore, type: KvType, /
    ) -> None: ...
    @property
    def global_(self) -> KvStore: ...
    @property
    def local(self) -> KvStore: ...
    @property
    def states(self) -> KvStore: ...

class Arena:
    def __init__(self, numa_nodes: list[int], /) -> None: ...

class Matrix:
    def __init__(
        self,
        cpu: Cpu,
        tensors: Sequence[NDArray[np.uint8]],
        dtype: str,
        bias: list[float],
        scales: list[float] = ...,
        compact: bool = False,
        arena: Arena | None = None,
    ) -> None: ...
    def quantise(self, format: Format, arena: Arena | None = None) -> Matrix: ...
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
    clamped = 3
    squared = 4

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
        query_norm: Vector,
        key_norm: Vector,
        value_norm: Vector,
        sinks: Vector,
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
        convolution: Vector,
        decays: Vector,
        decay_biases: Vector,
        norm: Vector,
        tiled: bool,
    ) -> None: ...

class Mamba2:
    def __init__(
        self,
        *,
        input: Matrix,
        output: Matrix,
        groups: int,
        heads: int,
        key_dim: int,
        dim: int,
        layer: int,
        convolution: Vector,
        biases: Vector,
        decays: Vector,
        step_biases: Vector,
        skips: Vector,
        norm: Vector,
    ) -> None: ...

class ShortConvolution:
    def __init__(
        self, *, input: Matrix, output: Matrix, layer: int, convolution: Vector, biases: Vector
    ) -> None: ...

class Mlp:
    def __init__(
        self, gate_up: list[Matrix], down: Matrix, activation: Activation, gated: bool, /
    ) -> None: ...

class Scoring(enum.Enum):
    softmax = 0
    sigmoid = 1

class Experts:
    def __init__(
        self,
        router: Matrix,
        router_norm: Vector,
        experts: list[Mlp],
        scales: Vector,
        preferences: Vector,
        scoring: Scoring,
        chosen: int,
        normalised: bool,
        latent: list[Matrix],
        /,
    ) -> None: ...

class LayerInput:
    def __init__(
        self, gate: Matrix, output: Matrix, activation: Activation, layer: int, /
    ) -> None: ...

class ResidualBranch:
    def __init__(self, before: Vector, part: object, after: Vector, /) -> None: ...

class ResidualBlock:
    def __init__(
        self, branches: list[ResidualBranch], after: Vector, scale: float, carry: float, /
    ) -> None: ...

class LayerInputs:
    def __init__(
        self,
        table: Matrix,
        projection: Matrix,
        norm: Vector,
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
        blocks: list[ResidualBlock],
        final_norm: Vector,
        lm_head: Matrix,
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
        sees_ahead: bool,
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

"""What every part of a layer says about itself, whichever back end runs it."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from specrouter.models.parts.tensors import Reader, Tensors


class Needs(NamedTuple):
    """The settings of a part that our kernels limit."""

    inner: int  # The width of what its last matrix multiplies.
    head_dims: tuple[int, ...] = ()
    activation: str = ""


class Part(ABC):
    """A frozen dataclass of settings. Back ends find their code by its exact class, so a variant
    that needs other arithmetic is a subclass, and is never run as its parent by mistake."""

    kinds: ClassVar[dict[str, type]] = {}  # Every subclass, by its name.

    def __init_subclass__(cls) -> None:
        Part.kinds[cls.__name__] = cls

    @abstractmethod
    def needs(self) -> Needs: ...

    @abstractmethod
    def tensors(self, layer: Reader) -> Tensors: ...


class RecurrentState(NamedTuple):
    """The shapes of what a layer remembers of a whole sequence."""

    matrices: tuple[int, ...]  # In float32.
    tail: tuple[int, int]  # What was kept for the last few positions, in 16 bits.

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.matrices) + 2 * math.prod(self.tail)


class Mixer(Part):
    """A part that reads earlier positions, and so keeps something for each sequence."""

    module: str  # Its name within a layer.
    window: int = 0  # The positions that a row sees, or 0 for all.

    @property
    @abstractmethod
    def kept(self) -> int:
        """The numbers that a KV page keeps for each position."""

    @property
    def state(self) -> RecurrentState | None:
        return None

    @property
    def is_local(self) -> bool:
        """Whether it keeps only its latest positions."""
        return bool(self.window or self.state)

"""What the rest of SpecRouter asks of whatever runs a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

PAGE_SIZE = 16  # Positions in a KV page.

# A float32 numpy array, or a torch tensor that stays on its accelerator.
Array: TypeAlias = Any


class Local(NamedTuple):
    """What a sequence has for the layers that keep only their latest positions."""

    pages: list[int]  # As a span's, but of the local pages, and -1 where there is none.
    fork: int = -1
    # A recurrent layer starts from this state, which has taken in positions [0, base), and finds
    # the inputs of later ones in the local pages. State -1 has taken in nothing.
    state: int = -1
    base: int = 0
    # Unless this is -1, the state as it is after positions [0, until) is written there.
    into: int = -1
    until: int = 0


class HiddenStates(NamedTuple):
    """Where a head finds a sequence's hidden states."""

    pages: list[int]  # The target's.
    known: int  # From this position on, the states there are the head's own guesses.


class Span(NamedTuple):
    """The rows that one sequence adds to a batch.

    Row i writes its keys and values to `slots[i]` (page × PAGE_SIZE + offset), and attends to
    positions [0, positions[i]] of the page table `pages`.
    """

    tokens: list[int]
    positions: list[int]
    slots: list[int]
    pages: list[int]
    wanted: int  # Logits come back for this many rows, the last ones.
    # If this is a page, the first row's page starts as a copy of it, with what earlier spans of
    # the batch wrote there. So a branch reads its context in the same order as any other row.
    fork: int = -1
    # Unless this is 0, an executor may let each row see only the first page and this many of the
    # latest positions. It saves time at the cost of exactness, so it is never for the target.
    reach: int = 0
    local: Local | None = None  # With none, the local pages have the same numbers as the others.
    # With the sequence's latest tokens here, an executor may score only those and the frequent
    # ones, and give NEVER for the rest. This too is never for the target.
    text: Sequence[int] = ()
    # For a head. With none, its pages have the target's numbers.
    hidden: HiddenStates | None = None
    # With another tokenizer: the wanted rows that end one of the target's tokens.
    picked: Sequence[int] | None = None


class Capacity(NamedTuple):
    """The size of an executor's KV memory."""

    pages: int
    local: int
    states: int


class PageMemory(Protocol):
    """Pages, or recurrent states, as bytes. Any thread may read one, even during a pass."""

    @property
    def page_bytes(self) -> int: ...

    def read(self, page: int, /) -> bytes: ...

    def write(self, page: int, data: memoryview, /) -> None: ...


class KvBytes(NamedTuple):
    """A model's KV memory, for the disk cache."""

    identity: str  # Where this is the same, the same tokens give the same bytes.
    pages: Sequence[PageMemory]  # Each has a part of every page.
    local: PageMemory
    states: PageMemory


class Executor(Protocol):
    """A model's weights and KV memory. It keeps no state about sequences."""

    backend: str
    device: str
    # "bitwise" if a row's logits never depend on the rest of its pass, else "up to rounding".
    promise: str

    def forward(self, spans: Sequence[Span]) -> Array:
        """Runs one pass over a ragged batch. Returns [wanted rows, in order][vocabulary]."""

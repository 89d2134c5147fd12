"""Returns an unloaded model's memory to the system, and keeps Python's collector from stalling the
others' streams. A pass over the objects of torch and transformers holds the GIL for tenths of a
second, so those are frozen. A frozen object is still freed when its last reference goes, unless it
is in a cycle."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress


@contextmanager
def freezing_imports() -> Iterator[None]:
    modules = len(sys.modules)
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()


def give_back(remains: Sequence[Callable[[], object]]) -> None:
    """`remains` are weak references to what should be gone."""
    gc.collect()
    if any(each() is not None for each in remains):
        gc.unfreeze()
        gc.collect()
        gc.freeze()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(AttributeError):  # Only glibc has it, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)

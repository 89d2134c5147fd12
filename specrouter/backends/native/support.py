"""Which models the native executor can run."""

import logging
from functools import cache
from importlib import import_module

from specrouter.backends.coverage import uncovered
from specrouter.errors import first_line
from specrouter.models.sources.source import FLOATS, Source

log = logging.getLogger(__name__)

_CORE = "specrouter.backends.native._core"
_REINSTALL = "`make reinstall`, or pip install with --force-reinstall --no-deps --no-cache-dir"


def is_built() -> bool:
    return _why_missing() is None


@cache  # A start may lay its pool out several times.
def warn_if_missing() -> None:
    """pip hides CMake's warning, so this is the first that a user hears of it."""
    if why := _why_missing():
        log.warning("Models will be several times slower on a CPU: %s", why)


def _why_missing() -> str | None:
    try:
        import_module(_CORE)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _CORE:
            return (
                "the C++ extension is missing. Install a C++20 compiler and Python's headers "
                f"(g++ and python3-dev on Debian), then SpecRouter again: {_REINSTALL}"
            )
        return (
            f"the C++ extension does not load ({first_line(error)}). "
            f"Build it for this machine: {_REINSTALL}"
        )
    return None


def packed_bits() -> dict[str, float]:
    """The types of weights that it keeps, each with the bits that a weight then takes."""
    return dict(import_module(_CORE).PACKED_BITS) if is_built() else {}


def obstacle(source: Source, dtype: str = "auto") -> str | None:
    """Why it cannot run this one, if it cannot."""
    if not is_built():
        return "the C++ extension is missing"
    from specrouter.backends.native.parts import ACTIVATIONS, PARTS

    if why_not := uncovered(source, PARTS, ACTIVATIONS):
        return why_not
    if dtype != "auto" and [dtype] != [FLOATS.get(each) for each in source.types]:
        return f"its weights are not stored as {dtype}"
    return None

"""Which models the native executor can run."""

from importlib import import_module

from specrouter.backends.coverage import uncovered
from specrouter.models.sources.source import FLOATS, Source

_CORE = "specrouter.backends.native._core"


def is_built() -> bool:
    try:
        import_module(_CORE)
    except ImportError:
        return False
    return True


def packed_bits() -> dict[str, float]:
    """The types of weights that it keeps, each with the bits that a weight then takes."""
    return dict(import_module(_CORE).PACKED_BITS) if is_built() else {}


def obstacle(source: Source, dtype: str = "auto") -> str | None:
    """Why it cannot run this one, if it cannot."""
    if not is_built():
        return "the C++ extension is missing (install a C++20 compiler, then SpecRouter again)"
    from specrouter.backends.native.parts import ACTIVATIONS, PARTS

    if why_not := uncovered(source, PARTS, ACTIVATIONS):
        return why_not
    if dtype != "auto" and [dtype] != [FLOATS.get(each) for each in source.types]:
        return f"its weights are not stored as {dtype}"
    return None

"""Which models the native executor can run."""

from importlib import import_module

from specrouter.backends.coverage import uncovered
from specrouter.models.sources.source import FLOATS, Source


def is_built() -> bool:
    try:
        import_module("specrouter.backends.native._core")
    except ImportError:
        return False
    return True


def obstacle(source: Source, dtype: str = "auto") -> str | None:
    """Why it cannot run this one, if it cannot."""
    if not is_built():
        return "the C++ extension is missing (install a C++20 compiler, then SpecRouter again)"
    if why_not := uncovered(source):
        return why_not
    if dtype != "auto" and [dtype] != [FLOATS.get(each) for each in source.types]:
        return f"its weights are not stored as {dtype}"
    return None

"""Which models the native executor can run."""

from importlib import import_module

from specrouter.models.sources.source import FLOATS, Source


def is_built() -> bool:
    try:
        import_module("specrouter.backends.native._core")
    except ImportError:
        return False
    return True


def obstacle(source: Source, dtype: str = "auto") -> str | None:
    """Why it cannot run this one, if it cannot."""
    architecture = source.architecture
    if not is_built():
        return "the C++ extension is missing (install a C++20 compiler, then SpecRouter again)"
    if architecture.gap:
        return architecture.gap
    if source.quantised:
        return "its checkpoint is already quantised"
    types = source.types
    if not source.in_blocks and not FLOATS.keys() >= set(types):
        return f"its weights are {' and '.join(sorted(types))}"
    if dtype != "auto" and [dtype] != [FLOATS.get(each) for each in types]:
        return f"its weights are not stored as {dtype}"
    for layer in architecture.layers:
        mixer, mlp = layer.mixer, layer.feed_forward
        assert mlp
        if mlp.activation != "silu":
            return f"its activation is {mlp.activation}"
        widths = (architecture.width, mlp.inner, mixer.heads * mixer.head_dim)
        if mixer.head_dim % 16 or any(width % 32 for width in widths):
            return "its widths are not multiples of 32, or its heads' of 16"
    return None

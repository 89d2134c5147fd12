"""Which models our own kernels cover, on the CPU and on a GPU alike."""

from collections.abc import Container, Iterable

from specrouter.models.parts.part import Part
from specrouter.models.sources.source import FLOATS, Source

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def lacking(table: Container[type[Part]], parts: Iterable[Part]) -> str | None:
    """Names the first of the parts for which a back end's table has no code."""
    names = (type(part).__name__ for part in parts if type(part) not in table)
    return next((f"the back end has no code for its part {name}" for name in names), None)


def uncovered(
    source: Source, table: Container[type[Part]], activations: Container[str] = ACTIVATIONS
) -> str | None:
    """Why the back end with this table of parts cannot run the model, if that is so."""
    architecture = source.architecture
    if why_not := architecture.gap or lacking(table, architecture.parts):
        return why_not
    if source.quantised and not source.in_blocks:
        return "its checkpoint is already quantised"
    types = source.types
    if not source.in_blocks and not FLOATS.keys() >= set(types):
        return f"its weights are {' and '.join(sorted(types))}"
    for inner, head_dims, activation in (part.needs() for part in architecture.parts):
        if activation and activation not in activations:
            return f"its activation is {activation}"
        if architecture.width % 32 or inner % 32 or any(dim % 16 for dim in head_dims):
            return "its widths are not multiples of 32, or its heads' of 16"
    return None

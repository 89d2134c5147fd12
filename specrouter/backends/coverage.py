"""Which models our own kernels cover, on the CPU and on a GPU alike."""

from specrouter.models.architecture import Attention, DeltaNet, Experts, GatedMlp
from specrouter.models.sources.source import FLOATS, Source

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def uncovered(source: Source) -> str | None:
    """Why only transformers can run this one, if that is so."""
    architecture = source.architecture
    if architecture.gap:
        return architecture.gap
    if source.quantised:
        return "its checkpoint is already quantised"
    types = source.types
    if not source.in_blocks and not FLOATS.keys() >= set(types):
        return f"its weights are {' and '.join(sorted(types))}"
    widths, heads = [architecture.width], list[int]()
    for part in {part for layer in architecture.layers for part in layer.parts}:
        if isinstance(part, Attention | DeltaNet):
            widths.append(part.heads * part.value_dim)
            heads += (part.value_dim, part.key_dim if isinstance(part, DeltaNet) else part.head_dim)
            continue
        mlp = part.each if isinstance(part, Experts) else part
        if mlp.activation not in ACTIVATIONS:
            return f"its activation is {mlp.activation}"
        widths.append(mlp.inner if isinstance(mlp, GatedMlp) else mlp.width)
    if any(width % 32 for width in widths) or any(dim % 16 for dim in heads):
        return "its widths are not multiples of 32, or its heads' of 16"
    return None

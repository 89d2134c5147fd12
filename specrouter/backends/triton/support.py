"""Which models the Triton executor can run."""

from specrouter.backends.coverage import uncovered
from specrouter.errors import first_line
from specrouter.models.sources.source import Source

# The GGUF types that gguf_blocks.py reads, each with the bits that a weight then takes. A level has
# at least four, and each group's step and minimum have sixteen.
PACKED_BITS = {
    **{"Q4_0": 4.5, "Q4_1": 5.0, "Q5_0": 5.5, "Q5_1": 6.0, "Q8_0": 8.5, "IQ4_NL": 8.5},
    **{"Q2_K": 6.0, "Q3_K": 5.0, "Q4_K": 5.0, "Q5_K": 6.0, "Q6_K": 7.0, "IQ4_XS": 8.5},
}


def obstacle(source: Source) -> str | None:
    """Why it cannot run this one, if it cannot."""
    try:
        from specrouter.backends.triton.assembly import PARTS
    except Exception as error:  # A broken Triton must not stop what torch can run.
        return f"Triton cannot be imported: {first_line(error)}"
    if any(tensor.scale != 1 for tensor in source.tensors.values()):
        return "its matrices have separate scales"
    return uncovered(source, PARTS)

"""Which models the torch executor can run."""

from collections.abc import Iterable

from specrouter.backends.coverage import lacking
from specrouter.models.parts.attention import Attention, JointlyNormedAttention, SinkAttention
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.part import Mixer, Part

# Those that it can roll back. transformers itself runs every part that keeps no state.
_MIXERS: set[type[Part]] = {Attention, JointlyNormedAttention, SinkAttention, DeltaNet}


def obstacle(mixers: Iterable[Mixer]) -> str | None:
    """Why it cannot run a model with these, if it cannot."""
    return lacking(_MIXERS, mixers)

"""A config's rotary embedding."""

from typing import Any

import numpy as np

from specrouter.models.parts.attention import Rope


def rope_of(config: Any, dim: int, layer_type: str | None = None) -> Rope:
    """Within a model's context, it never depends on the length of the sequence."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if settings["rope_type"] == "default":
        dim = int(dim * settings.get("partial_rotary_factor", 1))
        frequencies = float(settings["rope_theta"]) ** (-np.arange(0, dim, 2) / dim)
        return Rope(tuple(frequencies.tolist()))
    scaled, amplitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=layer_type)
    return Rope(tuple(scaled.tolist()), amplitude)


def lengthen(config: Any, context: int | None) -> None:
    """Beyond its original context, LongRoPE turns every position by other factors, even those
    that are cached. So a pool that may go there uses those factors throughout."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and (
        (context or 0) > rope["original_max_position_embeddings"]
    ):
        rope["short_factor"] = rope["long_factor"]

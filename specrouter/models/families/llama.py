"""Llama, Mistral, and Qwen 2 and 3. Biases and heads' norms are there if their tensors are."""

from dataclasses import replace
from typing import Any

import numpy as np

from specrouter.models.architecture import Architecture, GatedMlp, Layer, Rope

# Within a model's context, none of these depends on the length of the sequence.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


def complete(outline: Architecture, config: Any) -> Architecture:
    settings = config.rope_parameters
    if settings["rope_type"] not in _ROPE_TYPES or settings.get("partial_rotary_factor", 1) != 1:
        return replace(outline, gap="its rotary embedding is of an unusual kind")
    rope = _rope(config, outline.layers[0].mixer.head_dim)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)
    layers = tuple(Layer(replace(layer.mixer, rope=rope), mlp) for layer in outline.layers)
    return replace(outline, layers=layers, norm_epsilon=config.rms_norm_eps, gap="")


def _rope(config: Any, dim: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = config.rope_parameters
    if settings["rope_type"] == "default":
        frequencies = float(settings["rope_theta"]) ** (-np.arange(0, dim, 2) / dim)
        return Rope(tuple(frequencies.tolist()))
    scaled, amplitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
    return Rope(tuple(scaled.tolist()), amplitude)

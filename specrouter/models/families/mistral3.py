"""Ministral 3: queries grow beyond the original context. Mistral Small 3 is plain Mistral."""

from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama


def complete(outline: Architecture, config: Any) -> Architecture:
    growth = config.rope_parameters.get("llama_4_scaling_beta") or 0.0
    period = config.rope_parameters.get("original_max_position_embeddings") or 0
    mixers = llama.mixers(outline, config, growth=growth, period=period)
    return llama.with_layers(outline, config, (llama.layer(m, llama.mlp(config)) for m in mixers))

"""Granite 3, and Granite 4 without Mamba layers: four scales, and perhaps experts."""

from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama
from specrouter.models.parts.feed_forward import Experts, GatedMlp


def complete(outline: Architecture, config: Any) -> Architecture:
    turns = config.model_type != "granitemoehybrid" or config.position_embedding_type == "rope"
    changes = {} if turns else {"rope": None}
    mixers = llama.mixers(outline, config, scale=config.attention_multiplier, **changes)
    parts: list[GatedMlp | Experts] = []
    if count := getattr(config, "num_local_experts", 0):
        each = GatedMlp("block_sparse_moe.experts", config.intermediate_size, config.hidden_act)
        parts.append(Experts(each, "block_sparse_moe.router", count, config.num_experts_per_tok))
    if inner := getattr(config, "shared_intermediate_size", 0):
        parts.append(GatedMlp("shared_mlp", inner, config.hidden_act))
    return llama.with_layers(
        outline,
        config,
        (llama.layer(mixer, *parts or [llama.mlp(config)]) for mixer in mixers),
        embedding_scale=config.embedding_multiplier,
        block_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )

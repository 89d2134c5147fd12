"""Granite 3 and 4: four scales, perhaps experts, and perhaps Mamba-2 in most layers."""

from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama
from specrouter.models.families.nemotron_h import check_mamba
from specrouter.models.parts.feed_forward import Experts, GatedMlp
from specrouter.models.parts.mamba2 import Mamba2
from specrouter.models.parts.part import Mixer

LAYER_TYPES = ["linear_attention"]  # Beside those of attention.


def complete(outline: Architecture, config: Any) -> Architecture:
    turns = config.model_type != "granitemoehybrid" or config.position_embedding_type == "rope"
    changes = {} if turns else {"rope": None}
    mixers = list[Mixer](
        llama.mixers(outline, config, scale=config.attention_multiplier, **changes)
    )
    for index, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind in LAYER_TYPES:
            mixers[index] = _mamba(config)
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


def _mamba(config: Any) -> Mamba2:
    check_mamba(config.hidden_act, config.time_step_limit)
    sizes = config.mamba_n_groups, config.mamba_n_heads, config.mamba_d_state, config.mamba_d_head
    return Mamba2("mamba", *sizes, config.mamba_d_conv)

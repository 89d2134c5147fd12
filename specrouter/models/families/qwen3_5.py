"""Qwen3-Next and Qwen 3.5: most layers have a gated delta net in place of attention."""

from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama, qwen3_moe
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.feed_forward import Experts, GatedMlp

LAYER_TYPES = ["linear_attention"]  # Beside those of attention.


def complete(outline: Architecture, config: Any) -> Architecture:
    net = DeltaNet(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        getattr(config, "tiled_value_heads", False),
    )
    attentions = enumerate(llama.mixers(outline, config, gated=True))
    layers = (
        llama.layer(
            net if config.layer_types[i] in LAYER_TYPES else each, *_feed_forward(config, i)
        )
        for i, each in attentions
    )
    return llama.with_layers(outline, config, layers, norm_offset=1.0)


def _feed_forward(config: Any, index: int) -> list[GatedMlp | Experts]:
    if not qwen3_moe.has_experts(config, index):
        return [llama.mlp(config)]
    inner, gate = config.shared_expert_intermediate_size, "mlp.shared_expert_gate"
    experts = qwen3_moe.experts(config)
    normalised = experts.normalised or config.model_type != "qwen3_next"
    shared = GatedMlp("mlp.shared_expert", inner, config.hidden_act, gate)
    return [replace(experts, normalised=normalised), shared]

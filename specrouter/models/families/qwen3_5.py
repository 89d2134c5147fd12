"""Qwen 3.5, dense or with experts: most layers have a gated delta net in place of attention."""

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
    parts: list[GatedMlp | Experts]
    if getattr(config, "num_experts", 0):
        inner, gate = config.shared_expert_intermediate_size, "mlp.shared_expert_gate"
        shared = GatedMlp("mlp.shared_expert", inner, config.hidden_act, gate)
        parts = [replace(qwen3_moe.experts(config), normalised=True), shared]
    else:
        parts = [llama.mlp(config)]
    mixers = zip(llama.mixers(outline, config, gated=True), config.layer_types, strict=True)
    layers = (llama.layer(net if kind == "linear_attention" else m, *parts) for m, kind in mixers)
    return llama.with_layers(outline, config, layers, norm_offset=1.0)

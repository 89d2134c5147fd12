"""Nemotron-H: each layer has just one of Mamba-2, attention, an MLP with no gate, and experts."""

import math
from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.families import llama
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.feed_forward import LatentExperts, SigmoidExperts, UngatedMlp
from specrouter.models.parts.mamba2 import Mamba2
from specrouter.models.parts.part import Part

LAYER_TYPES = ["linear_attention", "mlp", "moe"]  # Beside those of attention.


def complete(outline: Architecture, config: Any) -> Architecture:
    if "moe" in config.layer_types and config.n_group > 1:
        raise ValueError("its experts are in groups, which is not supported")
    check_mamba(config.mamba_hidden_act, config.time_step_limit)
    attention, activation = outline.layers[0].mixer, config.mlp_hidden_act
    assert isinstance(attention, Attention)
    sizes = config.n_groups, config.mamba_num_heads, config.ssm_state_size, config.mamba_head_dim
    experts = SigmoidExperts(
        UngatedMlp("mixer.experts", config.moe_intermediate_size, activation),
        "mixer.gate",
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.norm_topk_prob,
        factor=config.routed_scaling_factor,
        preferences="mixer.gate.e_score_correction_bias",
    )
    if config.moe_latent_size:
        experts = LatentExperts(
            **vars(experts),
            latent=config.moe_latent_size,
            narrowing="mixer.fc1_latent_proj",
            widening="mixer.fc2_latent_proj",
        )
    shared_inner = config.moe_shared_expert_intermediate_size
    parts: dict[str, list[Part]] = {
        "linear_attention": [Mamba2("mixer", *sizes, config.conv_kernel)],
        "full_attention": [replace(attention, module="mixer")],
        "mlp": [UngatedMlp("mixer", config.intermediate_size, activation)],
        "moe": [experts, UngatedMlp("mixer.shared_experts", shared_inner, activation)],
    }
    branches = (tuple(ResidualBranch("norm", p) for p in parts[k]) for k in config.layer_types)
    layers = (Layer((Block(each),)) for each in branches)
    return llama.with_layers(outline, config, layers, norm_epsilon=config.layer_norm_epsilon)


def check_mamba(activation: str, step_limits: Any) -> None:
    if activation != "silu" or tuple(step_limits or (0, math.inf)) != (0, math.inf):
        raise ValueError("its Mamba layers limit their steps or lack SiLU, which is not supported")

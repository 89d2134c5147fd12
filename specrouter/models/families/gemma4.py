"""Gemma 4: Gemma 3 with shared KV, an input for each layer, and perhaps experts."""

from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.families import gemma3
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.feed_forward import Experts, GatedMlp, LayerInput


def complete(outline: Architecture, config: Any) -> Architecture:
    kinds, activation = config.layer_types, config.hidden_activation
    first_shared = len(kinds) - config.num_kv_shared_layers
    latest = {kind: index for index, kind in enumerate(kinds[:first_shared])}

    def layer(index: int, mixer: Attention) -> Layer:
        mixer = replace(
            mixer,
            reads=None if index < first_shared else latest[kinds[index]],
            keys_are_values=config.attention_k_eq_v and not mixer.window,
            normalised_values=True,
        )
        doubled = config.use_double_wide_mlp and index >= first_shared
        inner = config.intermediate_size * (1 + doubled)
        branches = [ResidualBranch("pre_feedforward_layernorm", GatedMlp("mlp", inner, activation))]
        if getattr(config, "enable_moe_block", False):
            branches = [
                replace(branches[0], after="post_feedforward_layernorm_1"),
                _experts(config),
            ]
        blocks = gemma3.blocks(mixer, *branches)
        if width := getattr(config, "hidden_size_per_layer_input", 0):
            branch = ResidualBranch("", LayerInput(width, activation))
            blocks += (Block((branch,), "post_per_layer_input_norm"),)
        return Layer(blocks, "layer_scalar")

    mixers = gemma3.mixers(outline, config, 1.0)
    return gemma3.with_layers(outline, config, [layer(*each) for each in enumerate(mixers)])


def _experts(config: Any) -> ResidualBranch:
    experts = Experts(
        GatedMlp("experts", config.moe_intermediate_size, config.hidden_activation),
        "router.proj",
        config.num_experts,
        config.top_k_experts,
        router_norm="router.scale",
        scales="router.per_expert_scale",
    )
    return ResidualBranch("pre_feedforward_layernorm_2", experts, "post_feedforward_layernorm_2")

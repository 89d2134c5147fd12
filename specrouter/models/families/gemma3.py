"""Gemma 3: a norm on both sides of each part, and a rotary embedding for each kind of layer."""

from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.families import llama
from specrouter.models.families.rope import rope_of
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.feed_forward import GatedMlp


def complete(outline: Architecture, config: Any) -> Architecture:
    if config.attn_logit_softcapping:
        return replace(outline, gap="it caps its attention's scores")
    mlp = GatedMlp("mlp", config.intermediate_size, config.hidden_activation)
    layers = (
        Layer(blocks(mixer, ResidualBranch("pre_feedforward_layernorm", mlp)))
        for mixer in mixers(outline, config, config.query_pre_attn_scalar**-0.5)
    )
    return replace(with_layers(outline, config, list(layers)), norm_offset=1.0)


def mixers(outline: Architecture, config: Any, scale: float) -> list[Attention]:
    return [
        replace(mixer, scale=scale, rope=rope_of(config, mixer.head_dim, kind))
        for layer, kind in zip(outline.layers, config.layer_types, strict=True)
        if isinstance(mixer := layer.mixer, Attention)
    ]


def blocks(mixer: Attention, *feed_forward: ResidualBranch) -> tuple[Block, ...]:
    first = Block((ResidualBranch("input_layernorm", mixer),), "post_attention_layernorm")
    return first, Block(feed_forward, "post_feedforward_layernorm")


def with_layers(outline: Architecture, config: Any, layers: list[Layer]) -> Architecture:
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping or 0.0
    return llama.with_layers(outline, config, layers, embedding_scale=scale, logit_cap=cap)

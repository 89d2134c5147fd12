"""OLMo 2 and 3: a norm after each part and none before it, and norms across all heads."""

from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.families import llama
from specrouter.models.families.rope import rope_of
from specrouter.models.parts.attention import Attention, JointlyNormedAttention


def complete(outline: Architecture, config: Any) -> Architecture:
    def layer(index: int, plain: Attention) -> Layer:
        kind = config.layer_types[index] if config.model_type == "olmo3" else None
        mixer = replace(
            JointlyNormedAttention.like(plain), rope=rope_of(config, plain.head_dim, kind)
        )
        first = Block((ResidualBranch("", mixer),), "post_attention_layernorm")
        second = Block((ResidualBranch("", llama.mlp(config)),), "post_feedforward_layernorm")
        return Layer((first, second))

    layers = (layer(i, m) for i, m in outline.mixers.items() if isinstance(m, Attention))
    return llama.with_layers(outline, config, layers)

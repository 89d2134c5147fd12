"""LFM2 and LFM2.5, dense or with experts: most layers have a short convolution for attention."""

from typing import Any

from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.families import llama
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.feed_forward import GatedMlp, SigmoidExperts
from specrouter.models.parts.short_convolution import ShortConvolution

LAYER_TYPES = ["conv"]  # Beside those of attention.


def complete(outline: Architecture, config: Any) -> Architecture:
    convolution = ShortConvolution(config.hidden_size, config.conv_L_cache)
    mlp = GatedMlp("feed_forward", _inner(config), "silu")

    def layer(index: int, attention: Attention) -> Layer:
        mixer = convolution if config.layer_types[index] == "conv" else attention
        dense = index < getattr(config, "num_dense_layers", config.num_hidden_layers)
        second = ResidualBranch("ffn_norm", mlp if dense else _experts(config))
        return Layer((Block((ResidualBranch("operator_norm", mixer),)), Block((second,))))

    layers = (layer(*each) for each in enumerate(llama.mixers(outline, config)))
    return llama.with_layers(outline, config, layers, norm_epsilon=config.norm_eps)


def _inner(config: Any) -> int:
    if not getattr(config, "block_auto_adjust_ff_dim", False):
        return int(config.intermediate_size)
    inner, step = 2 * int(config.intermediate_size) // 3, int(config.block_multiple_of)
    if config.block_ffn_dim_multiplier is None:
        return inner
    return -(-int(config.block_ffn_dim_multiplier * inner) // step) * step


def _experts(config: Any) -> SigmoidExperts:
    return SigmoidExperts(
        GatedMlp("feed_forward.experts", config.moe_intermediate_size, "silu"),
        "feed_forward.gate",
        config.num_experts,
        config.num_experts_per_tok,
        config.norm_topk_prob,
        factor=config.routed_scaling_factor,
        preferences="feed_forward.expert_bias" * config.use_expert_bias,
    )

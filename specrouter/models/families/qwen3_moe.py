"""Qwen 3 with experts, in some layers or in all."""

from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama
from specrouter.models.parts.feed_forward import Experts, GatedMlp


def complete(outline: Architecture, config: Any) -> Architecture:
    def feed_forward(index: int) -> Experts | GatedMlp:
        return experts(config) if has_experts(config, index) else llama.mlp(config)

    mixers = enumerate(llama.mixers(outline, config))
    return llama.with_layers(outline, config, (llama.layer(m, feed_forward(i)) for i, m in mixers))


def has_experts(config: Any, index: int) -> bool:
    between = (index + 1) % getattr(config, "decoder_sparse_step", 1)
    dense = between or index in getattr(config, "mlp_only_layers", ())
    return bool(getattr(config, "num_experts", 0) and not dense)


def experts(config: Any) -> Experts:
    each = GatedMlp("mlp.experts", config.moe_intermediate_size, config.hidden_act)
    normalised = getattr(config, "norm_topk_prob", True)
    return Experts(each, "mlp.gate", config.num_experts, config.num_experts_per_tok, normalised)

"""gpt-oss: attention with sinks, and experts that have biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama
from specrouter.models.parts.attention import SinkAttention
from specrouter.models.parts.feed_forward import Experts, GatedMlp


def complete(outline: Architecture, config: Any) -> Architecture:
    if (config.swiglu_alpha, config.swiglu_limit) != (1.702, 7):
        return replace(outline, gap="its activation is not clamped as gpt-oss's is")
    each = GatedMlp("mlp.experts", config.intermediate_size, "clamped silu")
    experts = Experts(each, "mlp.router", config.num_local_experts, config.num_experts_per_tok)
    layers = (llama.layer(SinkAttention.like(m), experts) for m in llama.mixers(outline, config))
    return llama.with_layers(outline, config, layers)

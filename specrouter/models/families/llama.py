"""Llama's layer, which most families vary. As it stands: Mistral, Qwen 2 and 3, and Phi-3 and 4."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.families.rope import rope_of
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.feed_forward import GatedMlp
from specrouter.models.parts.part import Mixer, Part


def complete(outline: Architecture, config: Any) -> Architecture:
    return with_layers(outline, config, (layer(m, mlp(config)) for m in mixers(outline, config)))


def mixers(outline: Architecture, config: Any, **changes: Any) -> list[Attention]:
    plain = [each.mixer for each in outline.layers if isinstance(each.mixer, Attention)]
    changes = {"rope": rope_of(config, plain[0].head_dim)} | changes
    return [replace(mixer, **changes) for mixer in plain]


def mlp(config: Any) -> GatedMlp:
    return GatedMlp("mlp", config.intermediate_size, config.hidden_act)


def layer(mixer: Mixer, *feed_forward: Part) -> Layer:
    second = tuple(ResidualBranch("post_attention_layernorm", part) for part in feed_forward)
    return Layer((Block((ResidualBranch("input_layernorm", mixer),)), Block(second)))


def with_layers(
    outline: Architecture, config: Any, layers: Iterable[Layer], **changes: Any
) -> Architecture:
    changes = {"norm_epsilon": getattr(config, "rms_norm_eps", 0), "gap": ""} | changes
    return replace(outline, layers=tuple(layers), **changes)

"""SmolLM3: some layers have no rotary embedding."""

from dataclasses import replace
from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import llama


def complete(outline: Architecture, config: Any) -> Architecture:
    layers = (
        llama.layer(mixer if turns else replace(mixer, rope=None), llama.mlp(config))
        for mixer, turns in zip(llama.mixers(outline, config), config.no_rope_layers, strict=False)
    )
    return llama.with_layers(outline, config, layers)

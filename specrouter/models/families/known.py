"""The families that are described in full."""

from typing import Any

from specrouter.errors import SetupError
from specrouter.models.architecture import Architecture
from specrouter.models.families import (
    gemma3,
    gemma4,
    generic,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral3,
    nemotron_h,
    olmo,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "qwen3", "phi3"), llama),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), granite),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), qwen3_5),
    **dict.fromkeys(("lfm2", "lfm2_moe"), lfm2),
    **dict.fromkeys(("olmo2", "olmo3"), olmo),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), gemma4),
    "gemma3_text": gemma3,
    "gpt_oss": gpt_oss,
    "ministral3": mistral3,
    "nemotron_h": nemotron_h,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}


def describe(name: str, config: Any) -> Architecture:
    family = _FAMILIES.get(config.model_type)
    outline = generic.outline(name, config, getattr(family, "LAYER_TYPES", ()))
    if not family:
        generic.check_paging(name, config)
        return outline
    complete: Architecture = family.complete(outline, config)
    mixers = complete.mixers.values()
    if any(mixer.window for mixer in mixers) and any(mixer.state for mixer in mixers):
        raise SetupError(
            f"{name} has both sliding-window and recurrent layers, which cannot be rolled back "
            "together; choose a model with only one of the two"
        )
    return complete

"""The families that are described in full."""

from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import (
    gemma3,
    gemma4,
    generic,
    granite,
    llama,
    mistral3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "qwen3", "phi3"), llama),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), granite),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen3_5),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), gemma4),
    "gemma3_text": gemma3,
    "ministral3": mistral3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}


def describe(name: str, config: Any) -> Architecture:
    family = _FAMILIES.get(config.model_type)
    outline = generic.outline(name, config, recurrent=family is qwen3_5)
    if not family:
        generic.check_paging(name, config)
        return outline
    complete: Architecture = family.complete(outline, config)
    return complete

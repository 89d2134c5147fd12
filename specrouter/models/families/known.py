"""The families that are described in full."""

from typing import Any

from specrouter.models.architecture import Architecture
from specrouter.models.families import generic, llama

_FAMILIES = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), llama.complete)


def describe(name: str, config: Any) -> Architecture:
    outline = generic.outline(name, config)
    complete = _FAMILIES.get(outline.family)
    return complete(outline, config) if complete else outline

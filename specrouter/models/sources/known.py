"""Chooses the source for a model's name."""

from specrouter.models.sources.safetensors import Safetensors
from specrouter.models.sources.source import Source


def open_source(name: str) -> Source:
    return Safetensors(name)

"""Chooses the source for a model's name."""

from specrouter.memo import Memo
from specrouter.models.sources import safetensors
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.source import Download, Source


def open_source(name: str, memo: Memo, context: int | None = None) -> Source:
    """`context` is the one that the user asked for."""
    if locating.is_gguf(name):
        from specrouter.models.sources.gguf.source import Gguf  # Only it needs the gguf package.

        return Gguf(name, memo, context)
    return safetensors.Safetensors(name, context)


def download_of(name: str) -> Download:
    return locating.download_of(name) if locating.is_gguf(name) else safetensors.download_of(name)

"""Chooses the source for a model's name."""

from specrouter.memo import Memo, stamps
from specrouter.models.sources import safetensors
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.source import Download, Source


def open_source(
    name: str, memo: Memo, context: int | None = None, hub_kernels: bool = False
) -> Source:
    """`context` is the one that the user asked for, and `hub_kernels` lets code be fetched."""
    if _is_gguf(name):
        from specrouter.models.sources.gguf.source import Gguf  # Only it needs the gguf package.

        return Gguf(name, memo, context, hub_kernels)
    source = safetensors.Safetensors(name, context, hub_kernels)
    memo.recall("shapes", (stamps(source.files), source.fingerprint), source.check_shapes)
    return source


def download_of(name: str) -> Download:
    return locating.download_of(name) if _is_gguf(name) else safetensors.download_of(name)


def _is_gguf(name: str) -> bool:
    return locating.is_gguf(name) or locating.is_gguf_repository(name)

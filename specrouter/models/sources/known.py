"""Chooses the source for a model's name."""

from contextlib import suppress
from pathlib import Path

from specrouter.memo import Memo, stamps
from specrouter.models.sources import hub, safetensors
from specrouter.models.sources.embedders import Task, task_of
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.source import Download, Source

# An index may be left over from before the shards were joined, and Medusa has a name of its own.
_OTHER_WEIGHTS = ("model.safetensors", "medusa_lm_head.safetensors")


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


def fetched(name: str) -> Path:
    """Downloads a model, a head or an embedder whole, unless it is here. Returns its folder, or the
    first of its GGUF files."""
    if _is_gguf(name):
        return locating.fetch(name)[0].absolute()
    folder = hub.fetch_folder(name)
    modules = folder.glob("[0-9]_Dense")  # An embedder's last layers may have folders of their own.
    with suppress(OSError, ValueError, KeyError, AttributeError):  # Opening it will say why.
        wanted = [path for each in (folder, *modules) for path in safetensors.weight_files(each)]
        for path in (path for path in wanted if not path.is_file()):
            hub.fetch_file(name, path, folder)
        if not all(map(Path.is_file, safetensors.weight_files(folder))):
            for other in _OTHER_WEIGHTS:
                hub.fetch_file(name, folder / other, folder)
    return folder.absolute()


def task_named(name: str) -> Task:
    """It downloads no weights."""
    return "generate" if _is_gguf(name) else task_of(hub.fetch_folder(name))


def _is_gguf(name: str) -> bool:
    return locating.is_gguf(name) or locating.is_gguf_repository(name)

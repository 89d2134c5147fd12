"""Finds the models in a folder, as people and other programs keep them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from specrouter.errors import SetupError
from specrouter.models.sources.gguf import locating, ollama

log = logging.getLogger(__name__)

_DEPTH = 3  # LM Studio has OWNER/MODEL/FILE, and a type that is split may have a folder of its own.


class Found(NamedTuple):
    path: Path  # A GGUF file, a checkpoint's folder, a pool file, or one of Ollama's manifests.
    name: str | None = None  # Unless the file says it.
    is_manifest: bool = False


def found_in(folder: Path) -> list[Found]:
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise SetupError(f"--models-dir is {folder}, which is not a folder")
    for store in (folder, folder / "models"):
        if (store / "manifests").is_dir() and (store / "blobs").is_dir():
            return [
                Found(path, name, True) for name, path in sorted(ollama.manifests_in(store).items())
            ]
    return list(_walk(folder, folder.name, _DEPTH))


def _walk(folder: Path, name: str, depth: int) -> Iterator[Found]:
    if name.startswith("models--") and (main := folder / "refs" / "main").is_file():
        snapshot = folder / "snapshots" / main.read_text(errors="replace").strip()
        yield from _walk(snapshot, name.removeprefix("models--").replace("--", "/"), 1)
        return
    inside = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if (folder / "config.json") in inside and any(p.suffix == ".safetensors" for p in inside):
        depth = 0
        yield Found(folder, name)
    models = locating.possible_models([path.name for path in inside])
    for path in inside:
        try:
            if path.is_dir():
                yield from _walk(path, path.name, depth - 1) if depth else ()
            elif path.name in models or path.suffix.lower() == ".toml":
                yield Found(path)
        except OSError as error:
            log.warning("Leaving out %s: %s", path.name, error.strerror)

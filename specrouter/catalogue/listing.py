"""Makes the list of models from what the operator named. Any download happens here, at the start,
so that none happens because a request asked."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from specrouter.catalogue.entry import Entry, is_pattern, loosely
from specrouter.errors import SetupError
from specrouter.memo import Memo
from specrouter.models.heads.known import is_head
from specrouter.models.pool_file import PoolSpec, choose_pool, read_pool
from specrouter.models.sources.embedders import task_of
from specrouter.models.sources.gguf import locating, ollama
from specrouter.models.sources.gguf.families import FAMILIES
from specrouter.models.sources.gguf.mends import FAMILY_NAMES
from specrouter.models.sources.known import fetched

log = logging.getLogger(__name__)

_DEPTH = (
    3  # Of folders within folders: LM Studio has OWNER/MODEL/FILE, and a type may have its own.
)


def listed(
    specs: Sequence[PoolSpec],
    folder: Path | None,
    names: Sequence[str],
    memo: Memo,
    max_model_len: int | None = None,
) -> list[Entry]:
    """`names` are further ones for the first model. A fault in one of `specs` is an error, and one
    in the folder only leaves that model out."""
    entries: list[Entry] = []
    for spec in specs:
        _add(entries, _entry(spec, memo))
    for name, path in _found_in(folder) if folder else ():
        try:
            if (entry := _found_entry(name, path, memo)) and not _has(entries, entry):
                _add(entries, entry)
        except SetupError as error:
            log.warning("Leaving out %s: %s", name or path.name, error)
    if not entries:
        raise SetupError(
            f"{folder} has no GGUF file, model's folder or pool file that can be served"
        )
    first, plain = entries[0], [name for name in names if not is_pattern(name)]
    shown = tuple(dict.fromkeys([*first.shown, *plain]))
    entries[0] = replace(first, shown=shown, others=(*first.others, *filter(is_pattern, names)))
    return [replace(entry, max_model_len=max_model_len) for entry in entries]


def _entry(spec: PoolSpec, memo: Memo, name: str | None = None) -> Entry:
    """Its pool names only files that are here."""
    models = (spec.target, *spec.drafters)
    paths = {model: fetched(model) for model in dict.fromkeys(each.model for each in models)}
    target, *drafters = (replace(each, model=str(paths[each.model])) for each in models)
    root, path = spec.target.model, paths[spec.target.model]
    is_an_id = spec.name == spec.target.name and not Path(root).expanduser().exists()
    local = replace(spec, target=target, drafters=tuple(drafters))
    shown = name or (root if is_an_id else spec.name)
    entry = Entry(local, root, path, (shown,), (spec.name, root), task_of(path), memo)
    if entry.facts.format == "gguf" and entry.facts.family not in {*FAMILIES, *FAMILY_NAMES}:
        raise SetupError(
            f"{shown} is a {entry.facts.family!r:.40} model, which cannot be run from GGUF. If it "
            "is an embedder or a reranker, give its hub id or its folder instead"
        )
    return entry


def _found_entry(name: str | None, path: Path, memo: Memo) -> Entry | None:
    if path.suffix.lower() == ".toml":
        return _entry(read_pool(path), memo)
    if path.is_dir() and is_head(str(path)):
        return None
    if not name:
        return _entry(choose_pool(None, str(path), ()), memo)
    # It is one of Ollama's manifests, and the file's own name is only a hash.
    spec, short = choose_pool(None, str(ollama.file_of(name, path)), ()), locating.short_name(name)
    copies = (replace(each, name=f"{short}-{each.quantization}") for each in spec.drafters)
    target = replace(spec.target, name=short)
    return _entry(replace(spec, name=short, target=target, drafters=tuple(copies)), memo, name)


def _has(entries: list[Entry], entry: Entry) -> bool:
    """A model of the folder may have been named too, to make it the first."""
    return any(e.spec.name == entry.spec.name and e.path.samefile(entry.path) for e in entries)


def _add(entries: list[Entry], entry: Entry) -> None:
    """A pool's profile and settings are stored under its name, so that must be its own too."""
    for other in entries:
        if loosely(other.name) == loosely(entry.name) or other.spec.name == entry.spec.name:
            raise SetupError(
                f"{entry.root} and {other.root} are both named {entry.spec.name}; rename one, or "
                "give it a pool file with a name of its own"
            )
    entries.append(entry)


def _found_in(folder: Path) -> Iterator[tuple[str | None, Path]]:
    """Each with its name, if the path does not give that."""
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise SetupError(f"--models-dir is {folder}, which is not a folder")
    for store in (folder, folder / "models"):
        if (store / "manifests").is_dir() and (store / "blobs").is_dir():
            return iter(sorted(ollama.manifests_in(store).items()))
    return ((None, path) for path in _walk(folder, _DEPTH))


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    inside = sorted(folder.glob("[!.]*"))
    if (folder / "config.json") in inside and any(p.suffix == ".safetensors" for p in inside):
        yield folder
        return
    models = locating.models_among([path.name for path in inside if path.is_file()])
    for path in inside:
        if path.name in models or path.suffix.lower() == ".toml":
            yield path
        elif depth and path.is_dir():
            yield from _walk(path, depth - 1)

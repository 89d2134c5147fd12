"""Makes the list of models from what the operator named. Any download happens here, at the start,
so that none happens because a request asked."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from specrouter.catalogue.entry import Entry, is_pattern, loosely
from specrouter.catalogue.searching import Found, found_in
from specrouter.errors import SetupError
from specrouter.memo import Memo
from specrouter.models.heads.known import is_head
from specrouter.models.markers import whole_characters
from specrouter.models.pool_file import PoolSpec, choose_pool, read_pool
from specrouter.models.sources.embedders import task_of
from specrouter.models.sources.gguf import ollama
from specrouter.models.sources.known import fetched

log = logging.getLogger(__name__)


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

    def add(spec: PoolSpec, name: str | None = None) -> None:
        entry = _entry(spec, name, () if entries else names, memo, max_model_len)
        # A model of the folder may have been named too, or have a pool file of its name.
        if not any(e.name == entry.name and e.path.samefile(entry.path) for e in entries):
            _check(entry, entries)
            entries.append(entry)

    for spec in specs:
        add(spec)
    for found in sorted(found_in(folder), key=_with_pool_files_first) if folder else ():
        try:
            add(_spec_of(found), found.name)
        except (SetupError, OSError) as error:
            log.warning(
                "Leaving out %s: %s", whole_characters(found.name or found.path.name), error
            )
    if not entries:
        raise SetupError(
            f"{folder} has no GGUF file, model's folder or pool file that can be served"
        )
    return entries


def _with_pool_files_first(found: Found) -> bool:
    return found.path.suffix.lower() != ".toml"


def _spec_of(found: Found) -> PoolSpec:
    path, name, is_manifest = found
    if not name:
        return (
            read_pool(path) if path.suffix.lower() == ".toml" else choose_pool(None, str(path), ())
        )
    if not is_manifest and is_head(str(path)):
        raise SetupError("it is a draft head, and not a whole model")
    # What the name leads to may be named by a hash.
    spec = choose_pool(None, str(ollama.file_of(name, path) if is_manifest else path), ())
    plain = re.sub("[/:]", "-", name)
    copies = tuple(replace(each, name=f"{plain}-{each.quantization}") for each in spec.drafters)
    return replace(spec, name=plain, target=replace(spec.target, name=plain), drafters=copies)


def _entry(
    spec: PoolSpec, name: str | None, aliases: Sequence[str], memo: Memo, max_model_len: int | None
) -> Entry:
    """Its pool names only files that are here."""
    models = (spec.target, *spec.drafters)
    paths = {model: fetched(model) for model in dict.fromkeys(each.model for each in models)}
    target, *drafters = (replace(each, model=str(paths[each.model])) for each in models)
    root, path = spec.target.model, paths[spec.target.model]
    is_an_id = spec.name == spec.target.name and not Path(root).expanduser().exists()
    shown = [name or (root if is_an_id else spec.name), *(n for n in aliases if not is_pattern(n))]
    others = spec.name, root, *filter(is_pattern, aliases)
    local = replace(spec, target=target, drafters=tuple(drafters))
    return Entry(
        local, root, path, tuple(dict.fromkeys(shown)), others, task_of(path), memo, max_model_len
    )


def _check(entry: Entry, others: list[Entry]) -> None:
    """It also reads the entry's facts, which are then known even if its files are deleted."""
    if whole_characters(names := entry.root + entry.name) != names:
        raise SetupError(f"the name {entry.root!a} is not UTF-8; rename it")
    if entry.facts.obstacle and entry.task == "generate":
        raise SetupError(f"{entry.name} cannot be served: {entry.facts.obstacle}")
    for other in others:  # A pool's profile and settings are stored under its name too.
        if loosely(other.name) == loosely(entry.name) or other.spec.name == entry.spec.name:
            raise SetupError(
                f"{entry.root} and {other.root} are both named {entry.spec.name}; rename one, or "
                "give it a pool file with a name of its own"
            )

"""One model that a server offers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from specrouter.catalogue.facts import Facts, facts_of
from specrouter.errors import RequestError
from specrouter.memo import Memo
from specrouter.models.pool_file import PoolSpec
from specrouter.models.sources.embedders import Task

_LONGEST_NAME = 256  # That a pattern matches. Every chunk of a stream repeats the name.
_MOST_SUGGESTED = 20
_ROUTES: dict[Task, str] = {
    "generate": "generates text; use it at /v1/chat/completions",
    "embed": "is an embedder; use it at /v1/embeddings",
    "rerank": "is a reranker; use it at /v1/rerank",
}


@dataclass(frozen=True, eq=False)
class Entry:
    spec: PoolSpec  # An embedder or a reranker is its target.
    root: str  # The target, as the operator named it.
    path: Path  # The target's folder, or its first GGUF file.
    shown: tuple[str, ...]  # The names that the list of models has.
    others: tuple[str, ...] = ()  # Further names, and patterns such as claude-*.
    task: Task = "generate"
    memo: Memo = Memo()  # noqa: RUF009 (it is frozen)
    max_model_len: int | None = None

    @property
    def name(self) -> str:
        return self.shown[0]

    @property
    def context(self) -> int:
        return min(self.facts.context, self.max_model_len or self.facts.context)

    @cached_property
    def facts(self) -> Facts:
        return facts_of(self.path, self.memo)


def only_entry(
    spec: PoolSpec, names: Sequence[str], files: Collection[Path] = (), memo: Memo | None = None
) -> Entry:
    """A server's only pool is listed under all of its names. `files` are its target's."""
    root, plain = spec.target.model, [name for name in names if not is_pattern(name)]
    first = min(files, default=Path(root))
    path = first.parent if first.suffix == ".safetensors" else first
    shown, patterns = dict.fromkeys([*plain, root, spec.name]), filter(is_pattern, names)
    return Entry(spec, root, path, tuple(shown), tuple(patterns), memo=memo or Memo())


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def loosely(name: str) -> str:
    """Ollama's clients add or drop the tag `latest`, and ignore case."""
    return name.lower().removesuffix(":latest")


def find(entries: Sequence[Entry], name: str | None, task: Task | None = None) -> Entry:
    """With no name, the first that does the task. A name is only ever compared, never opened."""
    if not name:
        entry = next((each for each in entries if each.task == task), entries[0])
    elif not (found := _named(entries, name)):
        known = [n for e in entries for n in (*e.shown, *filter(is_pattern, e.others))]
        advice = " or ".join(known) if len(known) <= _MOST_SUGGESTED else "one from /v1/models"
        message = f"that model is not served here; use {advice}"
        raise RequestError(message, "model", "model_not_found")
    else:
        entry = found
    if task not in (None, entry.task):
        able = [each.name for each in entries if each.task == task][:_MOST_SUGGESTED]
        advice = f"use {' or '.join(able)}" if able else "this server has no model that can"
        message = f"{entry.name} cannot {task}: it {_ROUTES[entry.task]}. For this route, {advice}"
        raise RequestError(message, "model")
    return entry


def _named(entries: Sequence[Entry], name: str) -> Entry | None:
    """Every model's own names come before any pattern."""
    names = [(n, e) for e in entries for n in e.shown] + [(n, e) for e in entries for n in e.others]
    found = [entry for known, entry in names if known == name]
    if not found and len(name) <= _LONGEST_NAME:
        found = [entry for known, entry in names if loosely(known) == loosely(name)]
        found += (e for known, e in names if is_pattern(known) and fnmatchcase(name, known))
    return next(iter(found), None)

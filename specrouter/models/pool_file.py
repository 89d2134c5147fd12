"""What a pool should hold, from a pool file or from `--target` and `--draft`."""

import difflib
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from specrouter.errors import SetupError
from specrouter.files import read_text, shipped
from specrouter.models.sources import hub
from specrouter.models.sources.gguf.locating import is_gguf, short_name
from specrouter.names import RESERVED

VERSION = 1
DEFAULT_POOL = "smollm2"
BACKENDS = ("auto", "native", "triton", "torch")
QUANTIZATIONS = ("none", "int8", "int6", "int4")

# Each key's type, or the words that it may be.
_Keys = dict[str, type | tuple[str, ...]]
_POOL_KEYS: _Keys = {
    "version": int,
    "name": str,
    "rule": ("shared-noise", "classical"),
    "target": dict,
    "drafters": list,
}
_TARGET_KEYS: _Keys = {
    "name": str,
    "model": str,
    "quantization": QUANTIZATIONS,
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "backend": BACKENDS,
    "device": str,
}
_DRAFTER_KEYS: _Keys = {
    **_TARGET_KEYS,
    "quantization": (*QUANTIZATIONS, "auto"),
    "from_target": bool,
    "layers": int,
}
_KINDS = {
    int: "a whole number, with no quotes",
    str: "text in quotes",
    bool: "true or false, with no quotes",
    dict: "one table, written [target]",
    list: "a list of tables, each written [[drafters]]",
}


@dataclass(frozen=True)
class ModelSpec:
    name: str
    model: str  # A hub id, with @revision if wanted, a folder, a GGUF file or name:tag.
    quantization: str = "none"  # For a drafter, "auto" is whatever makes it fastest.
    backend: str = "auto"
    device: str = "auto"  # Or a torch device, or several joined by commas to spread it over them.
    dtype: str = "auto"
    from_target: bool = False  # Made from the target's weights, and reads the target's KV.
    layers: int | None = None  # With from_target: only this many, the first ones.
    automatic: bool = False  # Nobody asked for it, so it is left out wherever it would not help.


@dataclass(frozen=True)
class PoolSpec:
    name: str
    target: ModelSpec
    drafters: tuple[ModelSpec, ...] = ()
    rule: str = "shared-noise"
    open_to_drafters: bool = False  # Only its target was named, so a known drafter may join it.


def choose_pool(
    pool: str | Path | None,
    target: str | None,
    drafts: Sequence[str],
    quantization: str | None = None,
) -> PoolSpec:
    """`pool` may name a model, which is then the target. `quantization` is the target's."""
    if pool is not None and target is not None:
        raise SetupError("give either a pool or --target, not both")
    if pool and _is_model(str(pool)):
        target = str(pool)
    if target is None and drafts:
        raise SetupError("--draft needs --target: name the model whose answers you want")
    spec = (
        _around(target, drafts)
        if target is not None
        else read_pool(_find(str(pool or DEFAULT_POOL)))
    )
    return with_quantization(spec, quantization)


def with_quantization(spec: PoolSpec, quantization: str | None) -> PoolSpec:
    if quantization is None:
        return spec
    if quantization.lower() not in QUANTIZATIONS:
        raise SetupError(f"--quantization is {quantization!r}; use {', '.join(QUANTIZATIONS)}")
    return replace(spec, target=replace(spec.target, quantization=quantization.lower()))


def _around(target: str, drafts: Sequence[str]) -> PoolSpec:
    served = ModelSpec(_default_name(target), target)
    drafters: list[ModelSpec] = []
    for draft in drafts:
        name = _default_name(draft)
        while name in (served.name, *RESERVED, *(drafter.name for drafter in drafters)):
            name += "-draft"
        drafters.append(ModelSpec(name, draft, "auto"))
    copy = replace(
        served, name=f"{served.name}-int4", quantization="int4", from_target=True, automatic=True
    )
    return PoolSpec(served.name, served, tuple(drafters or [copy]), open_to_drafters=not drafters)


def read_pool(path: Path) -> PoolSpec:
    return _Reader(path).pool()


def shipped_pools() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("chains").glob("*.toml"))}


def _is_model(name: str) -> bool:
    path = Path(name).expanduser()
    if name.lower() in shipped_pools() or name.lower().endswith(".toml"):
        return False
    return is_gguf(name) or path.is_dir() or (not path.exists() and bool(hub.ID.fullmatch(name)))


def _find(pool: str) -> Path:
    known = shipped_pools()
    if pool.lower() in known:
        return known[pool.lower()]
    if Path(pool).expanduser().is_file():
        return Path(pool).expanduser()
    raise SetupError(
        f"no pool or pool file named {pool!r}: use {', '.join(known)}, a TOML file's path, "
        "or a model: a GGUF file, a folder, a hub id or Ollama's name:tag"
    )


def _default_name(model: str) -> str:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve().name
    return short_name(model) if is_gguf(model) else Path(model.partition("@")[0]).name


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_text(path)

    def pool(self) -> PoolSpec:
        try:
            document = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            # The line is quoted, since its fault may be a character that looks like another.
            place, lines = re.search(r"at line (\d+)", str(error)), self._text.split("\n")
            quoted = f": {lines[int(place[1]) - 1].strip()!a:.100}" if place else ""
            self._fail(f"not valid TOML: {error}{quoted}")
        version = document.get("version", VERSION)
        if type(version) is int and version != VERSION:
            self._fail(f"format version {version!r} is not {VERSION}; upgrade SpecRouter")
        table = self._checked(document, _POOL_KEYS)
        if "target" not in table:
            self._fail('there is no target; add [target] with model = "..."')
        target = self._model(self._checked(table["target"], _TARGET_KEYS), "[target]")
        drafters = tuple(self._drafter(entry, target) for entry in table.get("drafters", []))
        names = [*RESERVED, target.name]
        for drafter in drafters:
            if drafter.name in names:
                self._fail(f"the name {drafter.name!r} is taken; give each model its own name")
            names.append(drafter.name)
        if target.name in RESERVED:
            self._fail(f"the name {target.name!r} is taken; give the target another name")
        name = table.get("name", self._path.stem)
        return PoolSpec(name, target, drafters, table.get("rule", PoolSpec.rule))

    def _drafter(self, entry: object, target: ModelSpec) -> ModelSpec:
        if not isinstance(entry, dict):
            self._fail(f"drafters must be {_KINDS[list]}", "drafters")
        table = self._checked(entry, _DRAFTER_KEYS)
        if not table.get("from_target"):
            if "layers" in table:
                self._fail("layers needs from_target = true", "layers")
            return self._model(table, "[[drafters]]")
        for key in table.keys() & {"model", "backend", "device", "dtype"}:
            self._fail(f"a drafter with from_target = true takes its {key} from the target")
        if table.get("layers", 1) < 1:
            self._fail("layers must be at least 1", "layers")
        name = target.name
        if "quantization" in table:
            name += f"-{table['quantization']}"
        if "layers" in table:
            name += f"-{table['layers']}-layers"
        return replace(target, **{"name": name, **table})

    def _model(self, table: dict[str, Any], heading: str) -> ModelSpec:
        if "model" not in table:
            self._fail(f'a {heading} table lacks model = "..." (a hub id, a folder or a file)')
        beside = self._path.parent / table["model"]
        model = str(beside) if beside.exists() else table["model"]
        device = "".join(table.get("device", "auto").lower().split())
        return ModelSpec(
            **{"name": _default_name(model), **table, "model": model, "device": device}
        )

    def _checked(self, table: dict[str, Any], keys: _Keys) -> dict[str, Any]:
        """The table with its keys and fixed words in lower case."""
        checked = {}
        for written, value in table.items():
            key = written.lower()
            if key not in keys:
                nearest = difflib.get_close_matches(key, keys, n=1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"use {', '.join(keys)}"
                self._fail(f"unknown key {written!r}; {hint}", written)
            if key in checked:
                self._fail(f"{key} is given twice", written)
            allowed = keys[key]
            if isinstance(allowed, tuple):
                if str(value).strip().lower() not in allowed:
                    self._fail(f"{key} is {value!r}; use {', '.join(allowed)}", written, str(value))
                value = str(value).strip().lower()
            elif type(value) is not allowed:
                self._fail(f"{key} must be {_KINDS[allowed]}", written, str(value))
            elif value == "":
                self._fail(f"{key} is empty; give it a value, or leave it out", written, '""')
            checked[key] = value
        return checked

    def _fail(self, problem: str, key: str | None = None, value: str = "") -> NoReturn:
        pattern = re.compile(rf"\s*\[*\s*[\"']?{re.escape(key or '')}[\"']?\s*[=\].]")
        found = {n: line for n, line in enumerate(self._text.split("\n"), 1) if pattern.match(line)}
        lines = [n for n, line in found.items() if value in line] or list(found)
        place = f", line {' or '.join(map(str, lines))}" if key and lines else ""
        raise SetupError(f"{self._path}{place}: {problem}")

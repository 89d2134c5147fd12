"""Finds a GGUF model's files: by its path, in a folder, in Ollama's store or on the hub."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from specrouter.errors import SetupError
from specrouter.models.sources import hub
from specrouter.models.sources.gguf import ollama
from specrouter.models.sources.source import Download

log = logging.getLogger(__name__)

MAGIC = b"GGUF"

_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # As in llama.cpp and Ollama.
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Files that come with a model: its vision projector, its heads, and its quantiser's statistics.
_SIDECAR = re.compile(r"(?i)mmproj|^(mtp|dflash|dspark|eagle3)[-._]|^(?!.*q\d).*imatrix")
# A whole model may have such a name too, but then it has no plainer one beside it.
_LIKELY_SIDECAR = re.compile(r"(?i)[-._](mtp|dflash|dspark|eagle3|assistant)([-._]|$)")
_HEAD_WORDS = {"mtp", "dflash", "eagle3", "assistant"}
_TYPE_WORD = re.compile(r"(i?q\d|b?f\d\d|\w|x+[sl])$")  # The words of Q4_K_M and the like.


def is_gguf(name: str) -> bool:
    """With no use of the network. Some programs keep their files with no suffix."""
    path = Path(name).expanduser()
    with suppress(OSError):
        if path.is_dir():
            return _has_only_gguf(_files_in(path))
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return name.lower().endswith(".gguf") or _tag(name) is not None


def is_gguf_repository(name: str) -> bool:
    """Whether a hub id that names no type has its weights only in GGUF files."""
    with suppress(Exception):  # Opening it as safetensors will say why.
        if (found := hub.ID.fullmatch(name)) and not Path(name).exists():
            config = hub.fetched_config(name)
            if not (config and any(config.parent.glob("*.safetensors"))):
                return _has_only_gguf(_listing(found["repository"], found["revision"]))
    return False


def short_name(name: str) -> str:
    if tag := _tag(name):
        name = f"{Path(re.split('[@:]', name.split('://')[-1])[0]).name}-{Path(tag).name}"
    return _stem(Path(name).name)


def fetch(name: str) -> list[Path]:
    """Its parts, in order."""
    if remote := _remote(name):
        from huggingface_hub import hf_hub_download

        repository, revision, sizes = remote
        if _tag(name) in (None, "latest"):
            log.info("%s names no type, so it is taken to mean %s", name, next(iter(sizes)))
        with hub.explained(name):
            return [Path(hf_hub_download(repository, part, revision=revision)) for part in sizes]
    path = _pulled(name) or Path(name).expanduser()
    if path.is_dir():
        path /= _only_model(name, _files_in(path))
    if not path.is_file():
        if ollama.NAME.fullmatch(name):
            raise ollama.not_pulled(name)
        raise SetupError(f"there is no file {name}; give a GGUF file's path, or owner/repo:Q4_K_M")
    parts = [path.with_name(part) for part in _parts(path.name)]
    for part in parts:
        if not part.is_file():
            raise SetupError(f"{name} is split, and its part {part.name} is missing beside it")
    return parts


def download_of(name: str) -> Download:
    remote = _remote(name)
    return Download(sum(remote[2].values()) if remote else 0)


def heads_beside(file: Path) -> list[Path]:
    """The files there that are named as this one's heads would be."""
    with suppress(OSError):
        return [
            file.with_name(n) for n in _heads(file.name, [p.name for p in file.parent.iterdir()])
        ]
    return []


def heads_in_repository(name: str, file: Path) -> list[str]:
    """If that file came from the hub by this name: the same, each by a name that fetches it."""
    with suppress(Exception):  # It is only advice.
        if (found := hub.ID.fullmatch(name)) and not (Path(name).exists() or _pulled(name)):
            listed = _listing(found["repository"], found["revision"] or found["last_revision"])
            return [f"{found['repository']}:{head}" for head in _heads(file.name, listed)]
    return []


def _heads(model: str, files: Collection[str]) -> list[str]:
    """A head's name has the model's first word, or only a type, beside the word for its kind.
    Those that have the most words in common with the model come first."""

    def words(file: str) -> list[str]:
        return re.split(r"[-._]", _stem(Path(file).name).lower())

    def may_be_its(file: str) -> bool:
        own = [
            word for word in words(file) if word not in _HEAD_WORDS and not _TYPE_WORD.match(word)
        ]
        named = file.lower().endswith(".gguf") and not _HEAD_WORDS.isdisjoint(words(file))
        return named and Path(file).name != model and (not own or words(model)[0] in own)

    found = filter(may_be_its, files)
    return sorted(found, key=lambda file: (-len({*words(file)} & {*words(model)}), file))


def _tag(name: str) -> str | None:
    """What follows the colon in owner/repo:TYPE, or in one of Ollama's names."""
    if Path(name).exists():
        return None
    if found := hub.ID.fullmatch(name):
        return found["type"]
    return name.rpartition(":")[2] if ollama.NAME.fullmatch(name) else None


def _pulled(name: str) -> Path | None:
    return ollama.model_file(name) if _tag(name) else None


def _stem(file: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", _PART.sub("", file))


def _parts(name: str) -> list[str]:
    found = _PART.search(name)
    count = int(found[1]) if found else 0
    return [_PART.sub(f"-{i + 1:05}-of-{count:05}", name) for i in range(count)] or [name]


def _files_in(folder: Path) -> list[str]:
    """A type that is split often has a folder of its own, and LM Studio has OWNER/MODEL/FILE."""
    patterns = ("[!.]*", "[!.]*/[!.]*.gguf", "[!.]*/[!.]*/[!.]*.gguf")
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths]


def _has_only_gguf(files: Collection[str]) -> bool:
    is_checkpoint = "config.json" in files and any(f.endswith(".safetensors") for f in files)
    has_gguf = any(file.lower().endswith(".gguf") for file in files)
    return has_gguf and not is_checkpoint and "adapter_config.json" not in files


def possible_models(files: Collection[str]) -> list[str]:
    """The first part of each."""
    ggufs = {_parts(file)[0] for file in files if file.lower().endswith(".gguf")}
    return [file for file in ggufs if not _SIDECAR.search(Path(file).name)]


def _models(files: Collection[str]) -> list[str]:
    """Of one repository, shortest name first."""
    models = possible_models(files)
    plain = [file for file in models if not _LIKELY_SIDECAR.search(Path(_stem(file)).name)]
    return sorted(plain or models, key=lambda file: (len(Path(_stem(file)).name), file))


def _only_model(folder: str, files: Collection[str]) -> str:
    models = _models(files)
    if not models:
        raise SetupError(f"{folder} has only files that come with a model; download the model too")
    if models[1:]:
        raise SetupError(f"{folder} has several models; name one of {', '.join(sorted(models))}")
    return models[0]


def _remote(name: str) -> tuple[str, str | None, dict[str, int]] | None:
    """The repository, the revision, and the size of each part. None if the model is here."""
    found = None if Path(name).exists() or _pulled(name) else hub.ID.fullmatch(name)
    if not found or (name.lower().endswith(".gguf") and not found["type"]):
        return None
    repository, revision = found["repository"], found["revision"] or found["last_revision"]
    with hub.explained(name):
        sizes = _listing(repository, revision)
    parts = _parts(_file_of_type(repository, sizes, found["type"]))
    for part in parts:
        if part not in sizes:
            raise SetupError(f"{name} is split, and its part {part} is missing")
    return repository, revision, {part: sizes[part] for part in parts}


def _file_of_type(repository: str, files: Collection[str], kind: str | None) -> str:
    """`kind` may also be a file's whole name."""
    if kind and kind in files:
        return kind
    models = _models(files)
    wanted = _DEFAULT_TYPES if kind in (None, "latest") else (str(kind),)
    for each in wanted:
        for file in models:
            if re.search(rf"(?i)(^|[-./_]){re.escape(each)}($|[-./])", _stem(file)):
                return file
    if wanted is _DEFAULT_TYPES and len(models) == 1:
        return models[0]
    kinds = sorted({re.split(r"[-./]", _stem(file))[-1] for file in models})
    if not kinds:
        raise SetupError(f"{repository} has no model in GGUF files")
    raise SetupError(
        f"{repository} has no file of type {wanted[0]}; it has {', '.join(kinds)}. "
        f"Name one, as in {repository}:{kinds[0]}"
    )


def _listing(repository: str, revision: str | None) -> dict[str, int]:
    """Each file's size. Without the network, those that have been downloaded."""
    from huggingface_hub import HfApi, constants, scan_cache_dir

    try:
        info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=10)
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}
    except Exception:
        with suppress(Exception):
            repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
            [cached] = (r for r in repos if r.repo_id == repository)
            wanted = revision or "main"
            [snapshot] = (r for r in cached.revisions if wanted in (*r.refs, r.commit_hash))
            return {
                file.file_path.relative_to(snapshot.snapshot_path).as_posix(): file.size_on_disk
                for file in snapshot.files
            }
        raise

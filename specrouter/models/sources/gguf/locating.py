"""Finds a GGUF model's files: a path, the parts of a split one, or one type in a hub repository."""

import re
from contextlib import suppress
from pathlib import Path

from specrouter.errors import SetupError
from specrouter.models.sources import hub
from specrouter.models.sources.source import Download

MAGIC = b"GGUF"

_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@([^:]+))?:([\w./-]+)(?:@(.+))?")
# Over half of such a file is under 4 bits a weight, and is widened to 32.
_WIDENED, _GROWTH = re.compile(r"(?i)[-._](IQ[123]|TQ[12])_"), 4
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Some programs keep their files with no suffix."""
    path = Path(name).expanduser()
    with suppress(OSError):
        if path.is_dir():
            return False
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return name.lower().endswith(".gguf") or bool(_ON_HUB.fullmatch(name))


def short_name(name: str) -> str:
    if not Path(name).exists() and (found := _ON_HUB.fullmatch(name)):
        name = f"{Path(found[1]).name}-{Path(found[3]).name}"
    return re.sub(r"(?i)\.gguf$", "", _PART.sub("", Path(name).name))


def fetch(name: str) -> list[Path]:
    """Its parts, in order."""
    if remote := _remote(name):
        from huggingface_hub import hf_hub_download

        repository, revision, sizes = remote
        with hub.explained(name):
            return [Path(hf_hub_download(repository, part, revision=revision)) for part in sizes]
    path = Path(name).expanduser()
    if not path.is_file():
        raise SetupError(f"there is no file {name}; give a GGUF file's path, or owner/repo:Q4_K_M")
    parts = [path.with_name(part) for part in _parts(path.name)]
    for part in parts:
        if not part.is_file():
            raise SetupError(f"{name} is split, and its part {part.name} is missing beside it")
    return parts


def download_of(name: str) -> Download:
    remote = _remote(name)
    sizes = remote[2] if remote else {}
    return Download(sum(n * (_GROWTH if _WIDENED.search(part) else 1) for part, n in sizes.items()))


def _parts(name: str) -> list[str]:
    found = _PART.search(name)
    count = int(found[1]) if found else 0
    return [_PART.sub(f"-{i + 1:05}-of-{count:05}", name) for i in range(count)] or [name]


def _remote(name: str) -> tuple[str, str | None, dict[str, int]] | None:
    """The repository, the revision, and the size of each part. None if the name is a path."""
    if Path(name).exists() or not (found := _ON_HUB.fullmatch(name)):
        return None
    repository, revision, kind = found[1], found[2] or found[4], found[3]
    with hub.explained(name):
        sizes = _listing(repository, revision)
    models = {
        file: re.sub(r"(?i)\.gguf$", "", _PART.sub("", file))
        for file in sizes
        if file.lower().endswith(".gguf") and "mmproj" not in file.lower()
    }
    wanted = re.compile(rf"(?i)(^|[-./_]){re.escape(kind)}$")
    matches = [file for file, stem in models.items() if file == kind or wanted.search(stem)]
    if not matches:
        kinds = sorted({re.split(r"[-./]", stem)[-1] for stem in models.values()})
        others = f"it has {', '.join(kinds)}" if kinds else "it has no GGUF files at all"
        raise SetupError(f"{repository} has no file of type {kind}; {others}")
    parts = _parts(min(matches, key=lambda file: (len(Path(models[file]).name), file)))
    for part in parts:
        if part not in sizes:
            raise SetupError(f"{name} is split, and its part {part} is missing")
    return repository, revision, {part: sizes[part] for part in parts}


def _listing(repository: str, revision: str | None) -> dict[str, int]:
    """Each file's size. Without the network, those that have been downloaded."""
    from huggingface_hub import HfApi, scan_cache_dir

    try:
        info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=10)
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}
    except Exception:
        with suppress(Exception):
            [cached] = (r for r in scan_cache_dir().repos if r.repo_id == repository)
            wanted = revision or "main"
            [own] = (r for r in cached.revisions if wanted in (*r.refs, r.commit_hash))
            return {
                file.file_path.relative_to(own.snapshot_path).as_posix(): file.size_on_disk
                for file in own.files
            }
        raise

"""Fetches a model's files from the Hugging Face hub, unless they are in a folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specrouter.errors import SetupError, first_line

_HOST = r"(?:https://)?(?:hf|huggingface)\.co/"
# owner/repo, with any revision before or after the type of a GGUF file.
ID = re.compile(
    rf"(?:{_HOST})?+(?P<repository>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^:]+))?"
    r"(?::(?P<type>[\w./-]+)(?:@(?P<last_revision>.+))?)?"
)
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def fetch_folder(source: str) -> Path:
    """The model's folder, with all but the weights in it."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")):
        raise SetupError(
            f"there is no folder {source}; give a model's folder, a GGUF file or a hub id"
        )
    repository, revision = _split(source)
    with explained(source), disable_progress_bars():
        try:
            found = snapshot_download(repository, revision=revision, allow_patterns=_SMALL_FILES)
        except LocalEntryNotFoundError:
            # With no network, a cache that transformers filled lacks the files that it never reads.
            if not (config := fetched_config(source)):
                raise
            return config.parent
    return Path(found)


def fetched_config(source: str) -> Path | None:
    """With no use of the network."""
    from huggingface_hub import try_to_load_from_cache

    if (folder := Path(source).expanduser()).is_dir():
        return folder / "config.json"
    repository, revision = _split(source)
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config) if isinstance(config, str) else None


def fetch_file(source: str, path: Path, snapshot: Path) -> None:
    """On this thread, so that Ctrl-C need not wait for gigabytes. The file may not exist."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if not Path(source).expanduser().is_dir():
        with explained(source), suppress(RemoteEntryNotFoundError):
            name = path.relative_to(snapshot).as_posix()
            hf_hub_download(_split(source)[0], name, revision=snapshot.name)


def size_of(source: str, path: Path, snapshot: Path) -> int:
    """Of a file as `fetch_file` names it, or 0 if the hub does not say."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if not Path(source).expanduser().is_dir():
        with suppress(Exception):  # Fetching it will say why.
            name = path.relative_to(snapshot).as_posix()
            url = hf_hub_url(_split(source)[0], name, revision=snapshot.name)
            return get_hf_file_metadata(url).size or 0
    return 0


def _split(source: str) -> tuple[str, str | None]:
    """Into the repository and the revision."""
    repository, _, revision = re.sub(f"^{_HOST}", "", source).partition("@")
    return repository, revision or None


@contextmanager
def explained(source: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise SetupError(f"{source} is gated; accept its licence and set HF_TOKEN") from error
    except Exception as error:
        raise SetupError(
            f"{source} is not a folder and could not be downloaded; check the name and the "
            f"network ({first_line(error)})"
        ) from error

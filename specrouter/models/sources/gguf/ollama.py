"""Finds a model that Ollama has pulled. Its store is only read, and nothing is downloaded."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from specrouter.errors import SetupError, first_line

NAME = re.compile(r"(?:\w[\w.-]*/){0,2}\w[\w.-]*:\w[\w.-]*")
_DEFAULT_PLACE = ("registry.ollama.ai", "library")  # The host and the owner that a name may omit.
_LAYER = "application/vnd.ollama.image."
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # Where Linux's installer puts it.


def model_file(name: str) -> Path | None:
    """The GGUF file of `model:tag`, if it has been pulled."""
    manifest = _manifests().get(_short(name.lower().replace(":", "/").split("/")))
    return file_of(name, manifest) if manifest else None


def file_of(name: str, manifest: Path) -> Path:
    try:
        layers = json.loads(manifest.read_bytes())["layers"]
        digests = {layer["mediaType"].removeprefix(_LAYER): layer["digest"] for layer in layers}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read Ollama's {manifest}: {first_line(error)}") from error
    if "adapter" in digests:
        raise SetupError(f"Ollama's {name} has a LoRA adapter; merge it in, and give that file")
    if not (digest := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", str(digests.get("model")))):
        raise SetupError(f"Ollama keeps no GGUF file for {name}; pull a tag that has one")
    blob = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
    if not blob.is_file():
        raise SetupError(f"Ollama's {name} lacks its file {blob}; run `ollama pull {name}`")
    return blob


def not_pulled(name: str) -> SetupError:
    others = ", ".join(sorted(_manifests())) or "no models that can be read"
    return SetupError(
        f"{name} is neither a file nor in Ollama's store ({' or '.join(map(str, _stores()))}), "
        f"which has {others}; run `ollama pull {name}`, or set OLLAMA_MODELS"
    )


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _manifests() -> dict[str, Path]:
    """In lower case, since Ollama ignores case."""
    found: dict[str, Path] = {}
    for store in reversed(_stores()):
        with suppress(OSError):  # The service's store may be closed to this user.
            found |= {name.lower(): path for name, path in manifests_in(store).items()}
    return found


def manifests_in(store: Path) -> dict[str, Path]:
    """By their shortest names. Each lies at HOST/OWNER/MODEL/TAG."""
    return {_short(path.parts[-4:]): path for path in store.glob("manifests/*/*/*/[!.]*")}


def _short(steps: Sequence[str]) -> str:
    *place, model, tag = steps
    for default in _DEFAULT_PLACE:
        place = place[1:] if place[:1] == [default] else place
    return f"{'/'.join([*place, model])}:{tag}"

"""Remembers what was slow to work out at a start. Losing any of it costs only that time again."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.files import write_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Memo:
    folder: Path | None = None  # With none, nothing is remembered.

    def recall(self, topic: str, key: object, work_out: Callable[[], Any]) -> Any:
        """What `work_out` gives, as JSON would. `key` holds all that it depends on."""
        if self.folder is None:
            return json.loads(json.dumps(work_out()))
        name = hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
        path = self.folder / f"{topic}-{name}.json"
        with suppress(OSError, ValueError):
            seal, _, text = path.read_text(encoding="utf-8").partition("\n")
            if seal == _seal(text):
                return json.loads(text)
        text = json.dumps(work_out())
        try:
            write_text(path, f"{_seal(text)}\n{text}")
        except SetupError as error:
            log.info("The next start will be as slow as this one: %s", error)
        return json.loads(text)


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Changes whenever one of the files does."""
    return sorted((str(f.absolute()), f.stat().st_size, f.stat().st_mtime_ns) for f in set(files))


def _seal(text: str) -> str:
    """It fits only this text, and only the build that wrote it."""
    return hashlib.sha256((_build() + text).encode()).hexdigest()


@cache
def _build() -> str:
    from importlib.metadata import distribution, version

    installed = distribution("specrouter")
    compiled = [Path(str(f.locate())) for f in installed.files or () if f.suffix == ".so"]
    libraries = [version(name) for name in ("gguf", "tokenizers", "transformers")]
    sources = (f for kind in ("*.py", "*.jinja") for f in Path(__file__).parent.rglob(kind))
    return ascii((libraries, stamps([*compiled, *sources])))

"""What an operator has set, and the file that keeps it across restarts."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from specrouter.errors import RequestError, SetupError, first_line
from specrouter.files import read_text, write_text

log = logging.getLogger(__name__)

VERSION = 1


@dataclass(frozen=True)
class Settings:
    speculation: Any = "auto"  # The pin, as the API writes it. Only a pool can check it.
    share: float = 1.0
    audit: float = 0.0  # The share of speculated answers that are decoded again.
    guard: bool = False  # Whether a red zone sets the share to 0.
    green_acceptance: float = 0.7
    green_speedup: float = 1.5
    red_acceptance: float = 0.5
    red_speedup: float = 1.0
    drift: float = 0.15  # The fall in a pair's acceptance that counts as drift.

    def __post_init__(self) -> None:
        for field in fields(self):
            value, most = getattr(self, field.name), 100 if "speedup" in field.name else 1
            if field.type is float and not (type(value) in (int, float) and 0 <= value <= most):
                raise RequestError(f"{field.name} must be a number from 0 to {most}", field.name)
        if type(self.guard) is not bool:
            raise RequestError("guard must be true or false", "guard")
        for name in ("acceptance", "speedup"):
            if getattr(self, f"red_{name}") > getattr(self, f"green_{name}"):
                raise RequestError(f"red_{name} must not exceed green_{name}", f"red_{name}")


def read_settings(path: Path | None) -> Settings:
    """A file that cannot be understood is moved aside, so that the next change does not lose it."""
    if path is None or not path.exists():
        return Settings()
    try:
        stored = dict(json.loads(read_text(path)))
        if (version := stored.pop("version")) == VERSION:
            settings = Settings(**stored)
            log.info("Using the operator's settings in %s", path)
            return settings
    except (SetupError, RequestError, KeyError, TypeError, ValueError) as error:
        aside = path.with_suffix(".corrupt")
        log.warning("%s is corrupt (%s); moving it to %s", path, first_line(error), aside.name)
        with suppress(OSError):
            path.replace(aside)
        return Settings()
    raise SetupError(f"{path} has format version {version!r}; upgrade SpecRouter, or remove it")


def write_settings(path: Path | None, settings: Settings) -> None:
    """A full disk must not stop an operator from turning speculation off, so this only warns."""
    try:
        if path:
            write_text(path, json.dumps({"version": VERSION, **asdict(settings)}, indent=2) + "\n")
    except SetupError as error:
        log.warning("The change holds only until a restart: %s", error)

"""What an operator has set, and the file that keeps it across restarts."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock
from pydantic import ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from specrouter.errors import RequestError, SetupError, SpecRouterError, first_line
from specrouter.files import read_text, write_text

log = logging.getLogger(__name__)

VERSION = 2
_READABLE = (1, VERSION)  # Version 1 lacks only `guard_reason`, whose default holds for it.
_LOCK_S = 1  # Another server holds the lock only while it writes.

# Keeps changed fields across restarts, or says why it could not.
Save = Callable[[Mapping[str, Any]], str | None]

Fraction = Annotated[float, Field(ge=0, le=1)]
Speedup = Annotated[float, Field(ge=0, le=100)]


@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid"))
class Settings:
    speculation: Any = "auto"  # The pin, as the API writes it. Only a pool can check it.
    share: Fraction = 1.0
    audit: Fraction = 0.0  # The share of speculated answers that are decoded again.
    guard: bool = False  # Whether a red zone sets the share to 0.
    guard_reason: str | None = None  # Why it did. This lasts until the share is raised.
    green_acceptance: Fraction = 0.7
    green_speedup: Speedup = 1.5
    red_acceptance: Fraction = 0.5
    red_speedup: Speedup = 1.0
    drift: Fraction = 0.15  # The fall in a pair's acceptance that counts as drift.

    def __post_init__(self) -> None:
        if self.share:
            object.__setattr__(self, "guard_reason", None)
        for name in ("acceptance", "speedup"):
            if getattr(self, f"red_{name}") > getattr(self, f"green_{name}"):
                raise RequestError(f"red_{name} must not exceed green_{name}", f"red_{name}")

    def changed(self, /, **changes: Any) -> Self:
        """A copy with these changes. A bad one raises a `RequestError` that names its field."""
        try:
            return replace(self, **changes)
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            raise RequestError(f"{field}: {problem['msg']}", field) from error


def starting_settings(path: Path | None) -> Settings:
    if (settings := read_settings(path)) != Settings():
        log.info("Using the operator's settings in %s", path)
    if settings.speculation == "off":
        _warn_off(path, "chain", {"speculation": "auto"})
    if settings.guard_reason:
        log.warning("The guard set the share to 0 in a red zone (%s)", settings.guard_reason)
    if not settings.share:
        _warn_off(path, "rollout", {"share": 1})
    return settings


def _warn_off(path: Path | None, route: str, remedy: Mapping[str, Any]) -> None:
    log.warning(
        "Speculation is off, by a saved setting. To turn it on, send PUT /admin/%s with %s, or "
        "remove %s and restart",
        *(route, json.dumps(remedy), path),
    )


def read_settings(path: Path | None) -> Settings:
    """A file that cannot be understood is moved aside, so that the next change does not lose it."""
    if path is None or not path.exists():
        return Settings()
    try:
        stored = dict(json.loads(read_text(path)))
        if (version := stored.pop("version")) in _READABLE:
            return Settings().changed(**stored)
    except (SetupError, RequestError, KeyError, TypeError, ValueError) as error:
        aside = path.with_suffix(".corrupt")
        log.warning("%s is corrupt (%s); moving it to %s", path, first_line(error), aside.name)
        with suppress(OSError):
            path.replace(aside)
        return Settings()
    raise SetupError(f"{path} has format version {version!r}; upgrade SpecRouter, or remove it")


def save_changes(path: Path | None, changes: Mapping[str, Any]) -> str | None:
    """Returns why not, if it fails: a full disk must not stop an operator's change.

    Only these fields are written, because other servers of the pool may share the file.
    """
    if path is None:
        return None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), _LOCK_S):
            stored = asdict(read_settings(path).changed(**changes))
            write_text(path, json.dumps({"version": VERSION, **stored}, indent=2) + "\n")
    except (SpecRouterError, OSError) as error:
        warning = f"The change holds only until a restart: {first_line(error)}"
        log.warning("%s", warning)
        return warning
    return None

"""Settings of an engine that do not belong to its pool."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specrouter.errors import SetupError
from specrouter.memo import Memo
from specrouter.models.placement import KV_DTYPES
from specrouter.models.pool_file import BACKENDS
from specrouter.routing.lengths import POLICIES

REQUEST_TIMEOUT_S = 3600.0  # A whole context on a slow CPU.


@dataclass(frozen=True, kw_only=True)
class Options:
    backend: str = "auto"
    threads: int | None = None  # None: the cores that the container really has.
    instruction_set: str | None = None  # None: the fastest that the CPU has.
    hub_kernels: bool = False  # Whether transformers may download kernels and run them.
    max_model_len: int | None = None
    kv_memory: int | None = None  # Bytes, for all models together.
    kv_dtype: str = "auto"  # "int8" keeps keys and values in eight bits, which changes answers.
    max_running: int = 32
    max_queue: int = 256  # Requests that may wait beyond those. Each choice of `n` counts.
    step_timeout: float = 300  # Seconds after which a round counts as hung.
    chat_template: str | None = None  # Jinja, in place of the model's own.
    generation_config: str = "auto"  # "none" leaves out the checkpoint's sampling defaults.
    override_generation_config: Mapping[str, float] | None = None  # Defaults above those.
    prefix_cache: bool = True
    disk_cache: int | None = None  # Bytes of the prefix cache to keep in `state_dir`.
    archive: bool = True  # Whether the latest answers are kept, to draft from.
    length_policy: str = "confidence"
    batch_cap: bool = True
    branches: bool = True  # Whether spare rows verify runners-up, and what follows those.
    probe: bool = True  # Whether models outside the running chain are measured on recent text.
    state_dir: Path | None = None
    profile: Path | None = None  # None: the one in `state_dir`, or else the shipped one.

    def __post_init__(self) -> None:
        for name, allowed in (
            ("backend", BACKENDS),
            ("kv_dtype", KV_DTYPES),
            ("length_policy", POLICIES),
        ):
            if getattr(self, name) not in allowed:
                raise SetupError(f"{name} is {getattr(self, name)!r}; use {', '.join(allowed)}")
        for name, least in (
            ("threads", 1),
            ("max_model_len", 2),
            ("kv_memory", 1),
            ("max_running", 1),
            ("max_queue", 0),
            ("step_timeout", 0.01),
        ):
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise SetupError(f"{name} is {value}; it must be at least {least}")
        if (self.threads or 1) > 1024:
            raise SetupError(f"threads is {self.threads}; it must be at most 1024")
        if not isinstance(self.disk_cache or 0, int | float):
            raise SetupError(f"disk_cache is {self.disk_cache!r}; give a number of bytes")
        if self.disk_cache and not self.disk_cache >= 1_000_000:
            raise SetupError(f"--disk-cache is {self.disk_cache} bytes; give a size such as 10GB")
        if self.disk_cache and not self.prefix_cache:
            raise SetupError("--disk-cache keeps the prefix cache; leave out --no-prefix-cache")

    def stored(self, kind: str, pool: str) -> Path:
        """Where a pool's "profiles" and its "admin" settings are kept."""
        return self._state / kind / f"{pool.replace('/', '-')}.json"

    @property
    def prefixes(self) -> Path:
        """The disk cache's folder, which all pools share."""
        return self._state / "prefixes"

    @property
    def memo(self) -> Memo:
        return Memo(self._state / "remembered")

    @property
    def _state(self) -> Path:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        folder = Path(self.state_dir or home / "specrouter")
        # Going on without it would lose a saved setting, such as speculation being off.
        for inside in (folder, folder / "admin", folder / "profiles"):
            try:
                with suppress(FileNotFoundError, NotADirectoryError):
                    (inside / "any").stat()
            except OSError as error:
                raise SetupError(
                    f"cannot enter {inside}: {error.strerror}; give --state-dir a folder of yours"
                ) from error
        return folder

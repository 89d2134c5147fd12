"""The target's KV as bytes, and a name for all that those bytes depend on."""

import hashlib
import logging
import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from specrouter.backends.heads.states import States
from specrouter.backends.native import _core
from specrouter.backends.native.executor import NativeExecutor
from specrouter.memo import Memo
from specrouter.models import machine
from specrouter.models.architecture import to_json
from specrouter.models.executor import PAGE_SIZE, KvBytes, PageMemory
from specrouter.models.pool import Pool

log = logging.getLogger(__name__)


def kv_bytes(pool: Pool, instruction_set: str | None, memo: Memo) -> KvBytes:
    target = pool.models[pool.target]
    executor, placement, source = target.executor, target.placement, pool.source
    assert isinstance(executor, NativeExecutor)
    stores, apart = executor.stores, pool.target in pool.local_limits
    pages: list[PageMemory] = [stores.global_, *([] if apart else [stores.local])]
    pages += map(_HiddenStatePages, executor.readers)
    identity = {
        "weights": sorted(_weights_digest(file, memo) for file in source.files),
        "config": (source.fingerprint, to_json(source.architecture)),
        "precision": (replace(placement.spec, name="", model=""), placement.kv_dtype),
        "layout": (apart, [memory.page_bytes for memory in (*pages, stores.local, stores.states)]),
        "heads": [(states.taps, states.whole) for states in executor.readers],
        "kernels": (instruction_set or _core.instruction_sets()[0], machine.processor()),
        "code": (_code_digest(), platform.libc_ver(), version("numpy"), version("gguf")),
    }
    name = hashlib.sha256(ascii(identity).encode()).hexdigest()
    return KvBytes(name, pages, stores.local, stores.states)


@dataclass
class _HiddenStatePages:
    """What the target leaves in its pages for a head."""

    states: States

    @property
    def page_bytes(self) -> int:
        return int(self.states.stored[:PAGE_SIZE].nbytes)

    def read(self, page: int, /) -> bytes:
        return bytes(self._rows(page).tobytes())

    def write(self, page: int, data: memoryview, /) -> None:
        self._rows(page)[:] = np.frombuffer(data, np.uint16).reshape(PAGE_SIZE, -1)

    def _rows(self, page: int) -> np.ndarray:
        return np.asarray(self.states.stored[page * PAGE_SIZE : (page + 1) * PAGE_SIZE])


def _weights_digest(file: Path, memo: Memo) -> str:
    """Of every byte: a fingerprint's samples would miss an edit of a few weights."""

    def work_out() -> str:
        log.info("Reading %s for the disk cache, once", file.name)
        return _digest(file)

    found = file.stat()  # Copying can keep a modification time, but not a change time.
    key = str(file.absolute()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return str(memo.recall("weights", key, work_out))


def _code_digest() -> list[str]:
    """By content, so that installing the same build again keeps the entries."""
    package = Path(__file__).parents[2]
    files = (
        file for part in ("backends", "kv", "models") for file in package.glob(f"{part}/**/*.py")
    )
    return list(map(_digest, [Path(_core.__file__), *sorted(files)]))


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()

"""A folder of checked entries, one to a file, within a size that all of its users keep to."""

import errno
import fcntl
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from specrouter.errors import SetupError

_FORMAT = b"SpecRouter KV 1\n"  # Then the entry's name, the CRC-32 of its data, and its data.
_NAME = re.compile("[0-9a-f]{64}")
_BLOCK = 4096
_LISTING = 256  # What a file adds to its folder's own size, at most.
_LEFT_FREE = 256 << 20  # Of the disk, so that the cache is never what fills it.
_AFTER_EVICTION = 0.95  # Of the size. Finding the oldest lists every file, so it is done in bulk.


class Folder:
    """A file's modification time is its last use. Only writers take the lock."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self._size = size
        try:
            self._make()
            with self._open("usage"):
                pass
        except OSError as error:
            raise SetupError(
                f"cannot keep the disk cache in {path}: {error.strerror}; "
                "choose another --state-dir"
            ) from error

    def has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.F_OK)

    def prefetch(self, name: str) -> None:
        """Has the system begin to read an entry, and does not wait for it."""
        if sys.platform == "linux":
            with suppress(OSError), (self.path / name).open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def read(self, name: str, size: int) -> memoryview | None:
        """An entry that is not as it was written is removed, so that it can be written again."""
        start = len(_header(name, ()))
        with suppress(OSError), (self.path / name).open("rb") as file:
            whole = memoryview(file.read(start + size + 1))
            if len(whole) == start + size and whole[:start] == _header(name, [whole[start:]]):
                return whole[start:]
        with suppress(OSError):
            (self.path / name).unlink()
        return None

    def touch(self, name: str) -> bool:
        """Records a use, and says whether there is such an entry."""
        now = time.time_ns()  # The file system's own clock is too coarse to order pages.
        with suppress(FileNotFoundError):
            os.utime(f"{self.path}/{name}", ns=(now, now))
            return True
        return False

    def write(self, name: str, parts: Sequence[bytes]) -> None:
        """Adds a whole entry, or raises OSError."""
        parts = [_header(name, parts), *parts]
        needed = _footprint(sum(map(len, parts)))
        if needed > self._size - 2 * _BLOCK:
            raise OSError(errno.EFBIG, f"an entry takes {needed} bytes, more than --disk-cache")
        with self._locked() as usage:
            if shutil.disk_usage(self.path).free < needed + _LEFT_FREE:
                raise OSError(errno.ENOSPC, f"the disk has under {_LEFT_FREE >> 20} MiB free")
            # Counted first: after a kill the count is too high, which the next listing mends.
            used = _count_in(usage)
            if used is None or used + needed > self._size:
                used = self._evict_for(needed)
            _set_count(usage, used + needed)
            try:
                with self._open("partial", os.O_TRUNC) as file:
                    file.writelines(parts)
                (self.path / "partial").replace(self.path / name)
            finally:
                (self.path / "partial").unlink(missing_ok=True)
        self.touch(name)

    def trim(self) -> None:
        """Counts the entries afresh, and removes any that are beyond the size."""
        with self._locked() as usage:
            _set_count(usage, self._evict_for(0))

    def _evict_for(self, needed: int) -> int:
        """Returns the bytes that are then in use."""
        (self.path / "partial").unlink(missing_ok=True)
        entries = []
        for name in filter(_NAME.fullmatch, os.listdir(self.path)):  # noqa: PTH208
            with suppress(FileNotFoundError):
                found = os.lstat(f"{self.path}/{name}")
                entries.append((found.st_mtime_ns, name, _footprint(found.st_size)))
        used = 2 * _BLOCK + sum(size for *_, size in entries)  # With the folder and the count.
        if used + needed > self._size:
            entries.sort(reverse=True)
            while entries and used + needed > _AFTER_EVICTION * self._size:
                _, name, size = entries.pop()
                (self.path / name).unlink(missing_ok=True)
                used -= size
        return used

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The file that counts the bytes in use, for one process at a time."""
        self._make()  # Deleting the folder is the way to clear it.
        with self._open("usage") as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = self.path.stat()
        if found.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if found.st_mode & 0o077:
            self.path.chmod(0o700)

    def _open(self, name: str, flags: int = 0) -> BinaryIO:
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        return os.fdopen(os.open(self.path / name, flags, 0o600), "r+b")


def _header(name: str, parts: Sequence[bytes | memoryview]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return _FORMAT + bytes.fromhex(name) + checksum.to_bytes(16)  # The data starts at byte 64.


def _footprint(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + _LISTING


def _count_in(usage: BinaryIO) -> int | None:
    text = usage.read(20)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _set_count(usage: BinaryIO, count: int) -> None:
    os.pwrite(usage.fileno(), b"%020d" % count, 0)

"""The output file, which is also the only record of how far a batch has come.

Each line's `id` holds a digest of its job and one of the settings, so the file itself says which
jobs it answers, and how. Lines are appended as they come, and put in order at the end.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from specrouter.batch.jobs import Job
from specrouter.batch.lines import Line
from specrouter.errors import SetupError
from specrouter.files import check_writable

_PREFIX = "batch_req_"
_OPENING = f'{{"id": "{_PREFIX}'.encode()
_ID = re.compile(_PREFIX + r"([0-9a-f]{24})([0-9a-f]{8})")
_PART_OF_ID = re.compile(re.escape(_OPENING) + rb"[0-9a-f]{0,32}")


@contextmanager
def open_output(path: Path, source: Path, jobs: Sequence[Job]) -> Iterator["OutputFile"]:
    """Refuses a file that holds anything but answers to these jobs, which `source` holds."""
    check_writable(path)
    if path.exists() and path.samefile(source):
        raise SetupError(f"{path} is the input itself; give --out another file")
    if path.exists() and not path.is_file():
        raise SetupError(f"{path} cannot be read back to resume; give --out an ordinary file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        try:  # Not filelock, which would empty the file that it locks.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SetupError(
                f"another batch is writing {path}; wait for it, or give --out another file"
            ) from error
        yield OutputFile(path, file, source, jobs)


class OutputFile:
    """It changes nothing until `begin` has accepted the settings."""

    def __init__(self, path: Path, file: FileIO, source: Path, jobs: Sequence[Job]) -> None:
        self.errors = 0  # Lines that hold one.
        self._path = path
        self._file = file
        self._source = source
        self._jobs = {job.digest: job for job in jobs}
        self._offsets: dict[str, int] = {}  # Of each whole line, by its job's digest.
        self._settings: set[str] = set()  # The digests in its lines. After `begin`, exactly one.
        self._end = 0  # Of its whole lines.
        self._read()

    @property
    def missing(self) -> list[Job]:
        return [job for digest, job in self._jobs.items() if digest not in self._offsets]

    def begin(self, settings: str) -> None:
        """`settings` is their digest. A torn last line is dropped, to be answered again."""
        if self._settings - {settings}:
            raise SetupError(
                f"{self._path} was written with another model or other settings; "
                "use the options that it was begun with, or give --out another file"
            )
        self._settings = {settings}
        if self._end < os.fstat(self._file.fileno()).st_size:
            with self._writing():
                self._file.truncate(self._end)

    def append(self, job: Job, line: Line) -> None:
        (settings,), digest = self._settings, job.digest
        data = json.dumps({"id": _PREFIX + digest + settings, **line}).encode() + b"\n"
        with self._writing():
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        self._offsets[digest] = self._end
        self._end += len(data)
        self.errors += bool(line["error"])

    def finish(self) -> None:
        """Once every job has its line, replaces the file with a copy in the input's order."""
        offsets = [self._offsets[digest] for digest in self._jobs]
        with self._writing():
            os.fsync(self._file.fileno())
            if offsets != sorted(offsets):
                _reorder(self._path.resolve(), offsets)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"cannot write {self._path}: {error.strerror}; "
                "its answers are kept, so put that right and run the same command again"
            ) from error

    def _read(self) -> None:
        with self._path.open("rb") as file:
            for number, data in enumerate(file, 1):
                if not data.endswith(b"\n"):
                    self._check_torn(number, data.rstrip(b"\0"))  # A power cut can leave zeros.
                    return
                if data.strip():
                    self._take(number, data)
                self._end += len(data)

    def _take(self, number: int, data: bytes) -> None:
        line = None
        with suppress(ValueError, RecursionError):
            line = json.loads(data)
        match line:
            case {"id": str(name), "error": error} if found := _ID.fullmatch(name):
                self._check_id(number, found)
                self._offsets[found[1]] = self._end
                self.errors += bool(error)
            case _:
                raise self._foreign(number)

    def _check_torn(self, number: int, data: bytes) -> None:
        """Only the beginning of a line that this batch would write may be dropped."""
        if data.startswith(_OPENING) and (found := _ID.search(data[:80].decode("latin-1"))):
            self._check_id(number, found)
        elif not (_OPENING.startswith(data) or _PART_OF_ID.fullmatch(data)):
            raise self._foreign(number)

    def _check_id(self, number: int, found: re.Match[str]) -> None:
        digest, settings = found.groups()
        if digest not in self._jobs:
            raise SetupError(
                f"line {number} of {self._path} answers something that is not in {self._source}; "
                "give --out another file or, if you have changed that prompt, delete the line"
            )
        if digest in self._offsets:
            raise SetupError(f"line {number} of {self._path} repeats an earlier line; delete it")
        self._settings.add(settings)

    def _foreign(self, number: int) -> SetupError:
        return SetupError(
            f"line {number} of {self._path} is not one that `specrouter batch` wrote; "
            "give --out another file"
        )


def _reorder(path: Path, offsets: list[int]) -> None:
    copy = path.with_name(f".{path.name}.ordered")
    try:
        with path.open("rb") as old, copy.open("wb") as new:
            shutil.copymode(path, copy)
            for offset in offsets:
                old.seek(offset)
                new.write(old.readline())
            new.flush()
            os.fsync(new.fileno())
        copy.replace(path)
    finally:
        copy.unlink(missing_ok=True)

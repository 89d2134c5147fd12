"""Reads a GGUF file's metadata and its table of tensors, and trusts neither.

The gguf package's reader believes any count, and takes many seconds over a large vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from specrouter.errors import SetupError, first_line
from specrouter.models.sources.gguf.locating import MAGIC
from specrouter.models.sources.unfinished import Extent, check_finished

_MOST_VALUES = 1 << 22  # Over twice those of the largest vocabulary.
_MOST_BYTES = 1 << 28
_MOST_DIMENSIONS = 5
_CODES = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By GGUFValueType.


class Entry(NamedTuple):
    part: int
    offset: int
    dtype: str
    shape: list[int]  # Outputs first.
    scales: Sequence[float] = ()  # One for the whole tensor, or one for each of its experts.
    rows: Sequence[int] = ()  # If it is only some of the rows that are stored from there: which.


class _Refusal(Exception):
    """Its text follows the file's name."""


class _Cursor:
    def __init__(self, data: mmap.mmap, offset: int) -> None:
        self.offset = offset
        self._data = data
        self._values = 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        """`code` is one of the struct module's."""
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def count(self) -> int:
        """Of the values that follow. Each takes at least a byte."""
        count: int = self.number("Q")
        self._values += count
        if count > len(self._data) - self.offset:
            raise _Refusal("is cut short, or corrupt; download it again")
        if self._values > _MOST_VALUES:
            raise _Refusal(f"has over {_MOST_VALUES} values in its header; download it again")
        return count

    def text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.number(_CODES[GGUFValueType(kind)])
        item, count = self.number("I"), self.count()
        if item in _CODES:
            return list(self.numbers(_CODES[item], count))
        return [self.value(item) for _ in range(count)]

    def _take(self, size: int) -> bytes:
        self.offset += size
        if self.offset > min(len(self._data), _MOST_BYTES):
            raise _Refusal("is cut short, or corrupt; download it again")
        return self._data[self.offset - size : self.offset]


def read_header(parts: list[Path]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata is the first part's."""
    headers = [_read_part(index, path) for index, path in enumerate(parts)]
    metadata = headers[0][0]
    entries = {name: entry for _, table in headers for name, entry in table.items()}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise SetupError(
            f"{parts[0]} is one of {count!r:.20} parts, and {len(parts)} are here; keep their "
            "names, which end like -00001-of-00002.gguf"
        )
    return metadata, entries


def _read_part(part: int, path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise _Refusal("is not a GGUF file; download it again")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                metadata, entries = _parse(part, _Cursor(data, len(MAGIC)))
    except _Refusal as refusal:
        raise SetupError(f"{path} {refusal}") from None
    except Exception as error:
        raise SetupError(f"cannot read {path} as GGUF: {first_line(error)[:200]}") from error
    check_finished(path, {name: _extent(entry) for name, entry in entries.items()})
    return metadata, entries


def _parse(part: int, cursor: _Cursor) -> tuple[dict[str, Any], dict[str, Entry]]:
    if (version := cursor.number("I")) not in (2, 3):
        if version and not version % (1 << 16):
            raise _Refusal("is big-endian; use a little-endian file")
        raise _Refusal(f"is in version {version} of GGUF, and only 2 and 3 can be read")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.text()) in metadata:
            raise _Refusal(f"gives {key!r:.60} twice; download it again")
        metadata[key] = cursor.value(cursor.number("I"))
    entries = dict(_entry(part, cursor) for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _Refusal(f"has the impossible alignment {alignment!r:.20}; download it again")
    start = cursor.offset + -cursor.offset % alignment
    return metadata, {name: e._replace(offset=start + e.offset) for name, e in entries.items()}


def _entry(part: int, cursor: _Cursor) -> tuple[str, Entry]:
    """Its offset is from the end of the header."""
    name, rank = cursor.text(), cursor.number("I")
    impossible = _Refusal(f"gives {name!r:.60} an impossible shape; download it again")
    if rank > _MOST_DIMENSIONS:
        raise impossible
    shape, kind = list(cursor.numbers("Q", rank))[::-1] or [1], cursor.number("I")
    if kind not in GGML_QUANT_SIZES:
        raise _Refusal(f"holds {name!r:.60} in the unknown type {kind}")
    if shape[-1] % GGML_QUANT_SIZES[kind][0] or not all(shape):
        raise impossible
    return name, Entry(part, cursor.number("Q"), GGMLQuantizationType(kind).name, shape)


def _extent(entry: Entry) -> Extent:
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[entry.dtype]]
    return entry.offset, entry.offset + math.prod(entry.shape) // weights * size

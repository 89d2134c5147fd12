"""Reads a GGUF file's metadata and its table of tensors, and trusts neither."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader

from specrouter.errors import SetupError, first_line
from specrouter.models.sources.gguf.locating import MAGIC

_MOST_VALUES = 1 << 22  # Twice those of the largest vocabulary. Each takes about 200 bytes to read.


class Entry(NamedTuple):
    part: int
    offset: int
    dtype: str
    shape: list[int]  # Outputs first.


class _Refusal(Exception):
    """Its text follows the file's name."""


class _Reader(GGUFReader):
    """The package's reader never notices the end of the file, and believes any count."""

    _values = 0
    _bytes: memoryview | None = None

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._bytes = self._bytes or self.data.data  # Several times quicker to slice.
        self._values += 1
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self._bytes):
            raise _Refusal("is cut short, or corrupt; download it again")
        if self._values > _MOST_VALUES:
            raise _Refusal(f"has over {_MOST_VALUES} values in its header; download it again")
        if self.byte_order != "I":
            raise _Refusal("is big-endian; use a little-endian file")
        return np.frombuffer(self._bytes, dtype, int(count), int(offset))

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        for field in fields:
            *_, dims, [number], _ = field.parts
            if number not in set(GGMLQuantizationType):
                raise _Refusal(f"holds {field.name!r} in the unknown type {number}")
            if not 1 <= len(dims) <= 4 or dims[0] % GGML_QUANT_SIZES[number][0] or not dims.all():
                raise _Refusal(f"gives {field.name!r} an impossible shape; download it again")
        super()._build_tensors(start_offs, fields)


def read_header(parts: list[Path]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata is the first part's."""
    headers = [_read_part(index, path) for index, path in enumerate(parts)]
    metadata = headers[0][0]
    entries = {name: entry for _, own in headers for name, entry in own.items()}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise SetupError(
            f"{parts[0]} is one of {count!r:.20} parts, and {len(parts)} are here; keep their "
            "names, which end like -00001-of-00002.gguf"
        )
    return metadata, entries


def _read_part(index: int, path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise _Refusal("is not a GGUF file; download it again")
        with np.errstate(over="raise"):
            reader = _Reader(path)
        return {key: field.contents() for key, field in reader.fields.items()}, {
            t.name: Entry(index, t.data_offset, t.tensor_type.name, t.shape.tolist()[::-1])
            for t in reader.tensors
        }
    except _Refusal as refusal:
        raise SetupError(f"{path} {refusal}") from None
    except Exception as error:
        raise SetupError(f"cannot read {path} as GGUF: {first_line(error)[:200]}") from error

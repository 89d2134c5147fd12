"""The entries of a JSON or JSON Lines data set, each with its place in the file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.profiling.samples import PROMPT_KEYS, is_turn, key_of

Entries = list[tuple[str, Any]]

_VALUE = re.compile(r"[^\s\ufeff]")  # Files that were joined may each have begun with a mark.
_NOT_ENTRIES = ("features", "schema", "tags", "authors")


def json_entries(path: Path, text: str) -> Entries:
    values = list(_values(path, text))
    if len(values) != 1:
        return values
    return [(f"entry {n}", entry) for n, entry in enumerate(_listed(path, values[0][1]), 1)]


def _values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """One after another, whether or not each keeps to a line."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, a line that is left open is noticed only on the next.
            own_lines = text[start : start + 2] == '{"' and text[error.pos - 1 :][:2] == "\n{"
            at = error.lineno - (own_lines and error.lineno == line + 1)
            raise SetupError(f"{path}, line {at}: not valid JSON: {error.msg}") from error
        except (RecursionError, ValueError) as error:
            raise SetupError(f"{path}, line {line}: its JSON is too deep or too large") from error
        yield f"line {line}", value


def _listed(path: Path, whole: Any) -> list[Any]:
    if isinstance(whole, list):
        return [whole] if whole and is_turn(whole[0]) and _is_one_talk(whole) else whole
    if not isinstance(whole, dict) or not whole:
        return [whole]
    if key := next((k for k in whole if key_of(k) in PROMPT_KEYS), None):
        return _by_column(whole, key) or [whole]
    if isinstance(columns := whole.get("columns"), list) and isinstance(whole.get("data"), list):
        rows = (row for row in whole["data"] if isinstance(row, list))  # pandas' "split".
        return [dict(zip(map(str, columns), row, strict=False)) for row in rows]
    lists = [k for k, v in whole.items() if isinstance(v, list) and v and k not in _NOT_ENTRIES]
    if lists[1:]:
        raise SetupError(
            f"{path} has several lists, {lists[0]!r} and {lists[1]!r}; keep one, or name it prompts"
        )
    if lists:
        return _listed(path, whole[lists[0]])
    return list(whole.values()) if all(isinstance(v, dict) for v in whole.values()) else [whole]


def _is_one_talk(turns: list[Any]) -> bool:
    """A list of prompts may have a `role` too, such as "teacher"."""
    return any(key_of(key) in ("content", "value", "parts", "text") for key in turns[0])


def _by_column(whole: dict[str, Any], key: str) -> list[Any]:
    """The rows, if `key` has a value for each: in a list, or by row number as pandas writes."""
    column = whole[key]
    if isinstance(column, dict) and "text" not in column:
        columns = {name: own for name, own in whole.items() if isinstance(own, dict)}
        return [{name: own.get(row) for name, own in columns.items()} for row in column]
    if not isinstance(column, list) or not column or is_turn(column[0]):
        return []
    if isinstance(column[0], dict):
        return column
    if key_of(key) == "turns" and isinstance(column[0], str):
        return []
    alike = {k: v for k, v in whole.items() if isinstance(v, list) and len(v) == len(column)}
    shared = {k: v for k, v in whole.items() if isinstance(v, str)}
    return [
        shared | dict(zip(alike, row, strict=True)) for row in zip(*alike.values(), strict=True)
    ]

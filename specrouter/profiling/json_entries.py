"""The entries of a JSON or JSON Lines data set, each with its place in the file."""

import json
import re
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.profiling.samples import PROMPT_KEYS, Entries, is_turn, key_of

_VALUE = re.compile(r"[^\s\ufeff]")  # Files that were joined may each have begun with a mark.
_NOT_ENTRIES = ("features", "schema", "tags", "authors")


def json_entries(path: Path, text: str) -> Entries:
    """Its values may follow one another, whether or not each keeps to a line. Where most do, a
    line that is not JSON is an entry too: the ValueError that says why."""
    values, decoder, start, end, line = Entries(), json.JSONDecoder(), 0, 0, 1
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (RecursionError, ValueError) as error:
            lines = _line_by_line(text)
            if 2 * sum(isinstance(entry, ValueError) for _, entry in lines) <= len(lines):
                return lines
            raise SetupError(f"{path}, line {line}: not valid JSON: {_cause(error)}") from error
        values.append((f"line {line}", value))
    if len(values) != 1:
        return values
    return [(f"entry {n}", entry) for n, entry in enumerate(_listed(path, values[0][1]), 1)]


def _line_by_line(text: str) -> Entries:
    entries = Entries()
    for number, line in enumerate(text.split("\n"), 1):
        if _VALUE.search(line):
            try:
                entry = json.loads(line.lstrip("\ufeff"))
            except (RecursionError, ValueError) as error:
                entry = ValueError(f"not valid JSON: {_cause(error, number)}")
            entries.append((f"line {number}", entry))
    return entries


def _cause(error: Exception, first_line: int = 1) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "too deep or too large"
    before, after = error.doc[: error.pos], error.doc[error.pos :]
    line = first_line + error.lineno - 1
    if after.startswith(("//", "/*", "#")):
        return f"remove the comment on line {line}"
    if before.rstrip().endswith(",") and after.startswith(("}", "]")):
        return f"remove the comma before the {after[0]} on line {line}"
    return f"{error.msg}: line {line} column {error.colno}"


def _listed(path: Path, whole: Any) -> list[Any]:
    if isinstance(whole, list):  # A list of prompts may have a `role` too, such as "teacher".
        keys = set(map(key_of, whole[0])) if whole and is_turn(whole[0]) else set()
        return [whole] if keys & {"content", "value", "parts", "text"} else whole
    if not isinstance(whole, dict):
        return [whole]
    if key := next((k for k in whole if key_of(k) in PROMPT_KEYS), None):
        return _by_column(whole, key) or [whole]
    lists = [k for k, v in whole.items() if isinstance(v, list) and v and k not in _NOT_ENTRIES]
    if lists[1:]:
        raise SetupError(
            f"{path} has several lists, {lists[0]!r} and {lists[1]!r}; keep one, or name it prompts"
        )
    return _listed(path, whole[lists[0]]) if lists else [whole]


def _by_column(whole: dict[str, Any], key: str) -> list[Any]:
    """The rows, if `key` has a value for each: in a list, or by row number as pandas writes."""
    column = whole[key]
    if isinstance(column, dict) and "text" not in column:
        columns = {name: cells for name, cells in whole.items() if isinstance(cells, dict)}
        return [{name: cells.get(row) for name, cells in columns.items()} for row in column]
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

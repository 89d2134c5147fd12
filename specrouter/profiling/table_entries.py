"""The rows of a CSV or TSV file, each with its place in the file."""

import csv
import io
import logging
import re
from pathlib import Path

from specrouter.errors import SetupError
from specrouter.profiling.samples import PROMPT_KEYS, USUAL_KEYS, Entries, key_of

log = logging.getLogger(__name__)

_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\0"  # A separator that no text holds.
_TOP = 40  # The lines in which the header is looked for.
_DATA = re.compile(r"\d+|.*[.?!]")  # A cell that is no column's name.


def header_of(text: str) -> tuple[int, str] | None:
    """The number of its line, and its separator. csv.Sniffer is misled by titles and by prose."""
    top = enumerate(text.split("\n", _TOP)[:_TOP], 1)
    lines = [(number, line) for number, line in top if line.strip(_SEPARATORS + " ")]
    for (number, line), (_, below) in zip(lines, lines[1:] or lines, strict=False):
        for separator in filter(below.count, _SEPARATORS):
            names = [key_of(cell.strip(' "')) for cell in line.split(separator)]
            is_data = number > lines[0][0] and any(map(_DATA.fullmatch, names))
            if any(names[1:]) and set(names) & set(PROMPT_KEYS) and not is_data:
                return number, separator
    for number, line in lines:
        if key_of(line.strip(_SEPARATORS + ' "')) in PROMPT_KEYS:
            return number, next(filter(line.count, _SEPARATORS), _ONE_COLUMN)
    return None


def table_entries(path: Path, text: str) -> Entries:
    header = header_of(text)
    start, separator = header or (1, _ONE_COLUMN)
    if separator == _ONE_COLUMN and _has_columns(text):
        if not header:
            raise SetupError(f"{path} has no column of prompts; put {USUAL_KEYS} in its header row")
        log.warning("%s names one column, so each whole row is a prompt", path)
    rows = _rows(path, text, start, separator)
    if not header:
        log.warning("%s has no header named prompt, so each row is one, the first too", path)
    keys = list(map(key_of, rows.pop(start))) if header else ["prompt"]
    if twice := [key for key in PROMPT_KEYS if keys.count(key) > 1]:
        raise SetupError(f"{path}, line {start}: two columns are named {twice[0]}; rename one")
    return [
        (f"line {line}", _entry(keys, cells))
        for line, cells in rows.items()
        if list(map(key_of, cells)) != keys  # Files that were joined repeat their header.
    ]


def _entry(keys: list[str], cells: list[str]) -> dict[str, str] | ValueError:
    if any(cells[len(keys) :]):
        return ValueError(
            f"{len(cells)} cells under a header of {len(keys)}; put quotes around a cell that "
            "holds the separator"
        )
    return dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False))


def _rows(path: Path, text: str, start: int, separator: str) -> dict[int, list[str]]:
    """Those from line `start` on that are not empty, by the line on which each begins."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text.split("\n", start - 1)[-1])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = {}, start
    try:
        for cells in reader:
            rows[line], line = [cell.strip() for cell in cells], start + reader.line_num
    except csv.Error as error:
        raise SetupError(
            f'{path}, line {line}: its quotes do not pair up; write a quote inside a cell as "", '
            "and put quotes around that cell"
        ) from error
    return {line: cells for line, cells in rows.items() if "".join(cells).strip(_SEPARATORS)}


def _has_columns(text: str) -> bool:
    """Whether some separator gives most rows one width, of several cells."""
    lines = [line for line in re.sub(r'"[^"]*"', "q", text).split("\n") if line.strip()][:_TOP]
    counts = ([line.count(separator) for line in lines] for separator in _SEPARATORS)
    return any(n and each.count(n) > max(1, len(each) / 2) for each in counts for n in set(each))

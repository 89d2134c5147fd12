"""The rows of a CSV or TSV file, each with its place in the file."""

import csv
import io
import logging
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from specrouter.errors import SetupError
from specrouter.profiling.json_entries import Entries
from specrouter.profiling.samples import PROMPT_KEYS, USUAL_KEYS, key_of

log = logging.getLogger(__name__)

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\0"  # No text holds it.
_TOP = 40  # The rows in which the header is looked for, and from which the separator is judged.


class _Row(NamedTuple):
    line: int
    cells: list[str]


def table_entries(path: Path, text: str, expected: bool) -> Entries | None:
    """None if the text is no table, unless the file's name says that one is `expected`.

    csv.Sniffer is misled by titles and by prose, so the separator is the one that gives a header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tops = {each: _rows(path, text, each, _TOP) for each in (*_SEPARATORS, _NO_SEPARATOR)}
    if found := _find_header(tops, expected):
        separator, at = found
        header, *rows = _rows(path, text, separator)[at:]
        if separator == _NO_SEPARATOR and any(_is_even(top[at + 1 :]) for top in tops.values()):
            log.warning("%s names one column, so each whole row is a prompt", path)
        return _named(path, header, rows)
    if not expected:
        if _is_even(tops["\t"]):
            log.warning("%s has tabs but no column named prompt, so each whole line is one", path)
        return None
    if any(_is_even(top[at:]) for top in tops.values() for at in range(len(top) // 2)):
        raise SetupError(f"{path} has no column of prompts; put {USUAL_KEYS} in its header row")
    log.warning("%s has no header named prompt, so each row is one, the first too", path)
    return [(f"line {row.line}", row.cells[0]) for row in _rows(path, text, _NO_SEPARATOR)]


def _find_header(tops: dict[str, list[_Row]], expected: bool) -> tuple[str, int] | None:
    """Its separator, and its place among the rows."""
    headers = [(each, at) for each, rows in tops.items() for at in _headers(rows)]
    for each, at in headers:  # The surest has several names, above rows that are as wide.
        if sum(map(bool, tops[each][at].cells)) > 1 and _is_even(tops[each][at:]):
            return each, at
    if not expected:
        return (_NO_SEPARATOR, 0) if (_NO_SEPARATOR, 0) in headers else None
    return min(headers, key=lambda found: (found[1], found[0] != _NO_SEPARATOR), default=None)


def _rows(path: Path, text: str, separator: str, most: int | None = None) -> list[_Row]:
    """Those that are not empty. All of a file is read strictly, and a trial of its top is not."""
    error, line = None, 1
    # Without commas to protect, many programs write quotes as they are.
    for quote in ('"', None) if separator in ("\t", _NO_SEPARATOR) else ('"',):
        lines = io.StringIO(text)
        reader = csv.reader(
            lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=not most
        )
        rows, line = [], 1
        try:
            for cells in islice(reader, most):
                rows.append(_Row(line, [cell.strip() for cell in cells]))
                line = reader.line_num + 1
            return [row for row in rows if any(cell.strip(_SEPARATORS) for cell in row.cells)]
        except csv.Error as failure:
            error = failure
    raise SetupError(
        f'{path}, line {line}: its quotes do not pair up; write a quote inside a cell as ""'
    ) from error


def _headers(rows: list[_Row]) -> list[int]:
    """Below the first row, numbers and sentences show a row of data, whatever else it holds."""

    def is_name(cell: str) -> bool:
        return not cell.isdigit() and not (" " in cell and cell[-1] in ".?!")

    return [
        at
        for at, (_, cells) in enumerate(rows)
        if any(key_of(cell) in PROMPT_KEYS for cell in cells)
        and (not at or all(map(is_name, cells)))
    ]


def _is_even(rows: list[_Row]) -> bool:
    """Whether most rows have one width, of several cells, which is the first's."""
    widths = [len(row.cells) for row in rows]
    return len(widths) > 1 and widths[0] > 1 and 2 * widths[1:].count(widths[0]) >= len(widths)


def _named(path: Path, header: _Row, rows: list[_Row]) -> Entries:
    keys = list(map(key_of, header.cells))
    for key in keys:
        if key in PROMPT_KEYS and keys.count(key) > 1:
            raise SetupError(f"{path}, line {header.line}: two columns are named {key}; rename one")
    for line, cells in rows:
        if any(cells[len(keys) :]):
            raise SetupError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(keys)}; put "
                "quotes around a cell that holds the separator"
            )
    return [
        (f"line {line}", dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False)))
        for line, cells in rows
        if list(map(key_of, cells)) != keys  # Files that were joined repeat their header.
    ]

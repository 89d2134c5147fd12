"""Prompt files: text with a prompt to a line, tables, and JSON data sets."""

import logging
import re
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.files import read_text
from specrouter.profiling.json_entries import json_entries
from specrouter.profiling.samples import USUAL_KEYS, Entries, Sample, sample_of
from specrouter.profiling.table_entries import header_of, table_entries

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".psv")
_UNREAD = re.compile(
    r"\.(xlsx?|ods|numbers|parquet|arrow|docx?|rtf|pdf|ya?ml|toml|xml|html?|gz|zip)"
)
# A prompt may begin with a bracket too, but its line does not then end as one of JSON does.
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])(.*[\[\]{},"])?[ \t]*(\n|$)')
_PARAGRAPHS = re.compile(r"\S[ \t]*\n[ \t]*\S.*\n[ \t]*\n\s*\S")  # Two lines, then a gap.


def read_prompts(path: Path) -> list[Sample]:
    samples, empty, doubts = [], [], set[str]()
    for place, entry in read_entries(path):
        try:
            sample = prompt_in(entry, doubts)
        except ValueError as error:
            raise SetupError(f"{path}, {place}: {error}") from error
        if sample.messages:
            samples.append(sample)
        else:
            empty.append(place)
    if not samples:
        raise SetupError(": ".join([f"{path} holds no prompts", *sorted(doubts)[:1]]))
    if empty:
        count = len(empty)
        log.warning(
            "%s: skipping %d in which the user says nothing, from %s", path, count, empty[0]
        )
    for doubt in sorted(doubts):
        log.warning("%s: %s", path, doubt)
    return samples


def prompt_in(entry: Any, doubts: set[str]) -> Sample:
    """As `sample_of`, but any failure is a ValueError that names the cause and the fix."""
    if isinstance(entry, ValueError):
        raise entry
    try:
        return sample_of(entry, doubts)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ValueError(f"no prompt here; give a string, or text under {USUAL_KEYS}") from error


def read_entries(path: Path) -> Entries:
    """An entry that cannot be read, where the others can, is the ValueError that says why."""
    suffix = path.suffix.lower()
    if _UNREAD.fullmatch(suffix):
        raise SetupError(f"{path}: {suffix} files are not read; save it as CSV, JSON or plain text")
    text = read_text(path)
    if text.lstrip().startswith("```"):
        raise SetupError(f"{path} begins with ```, as if copied from a chat; delete those lines")
    if suffix in _JSON or _LOOKS_LIKE_JSON.match(text):
        return json_entries(path, text)
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    header, _ = header_of(text) or (0, "")
    if suffix in _TABLES or (lines and header == lines[0][0]):
        return table_entries(path, text)
    if header:
        log.warning(
            "%s: each line is a prompt; if line %d is a table's header, name the file .csv",
            *(path, header),
        )
    elif _PARAGRAPHS.search(text) or text.count("\t") >= len(lines) > 1:
        log.warning(
            "%s: each line is a prompt; for columns or longer prompts, use CSV or JSON",
            path,
        )
    return [(f"line {n}", line) for n, line in lines]

"""Prompt files: text with a prompt to a line, tables, and JSON data sets."""

import logging
import re
from pathlib import Path

from specrouter.errors import SetupError
from specrouter.files import read_text
from specrouter.profiling.json_entries import Entries, json_entries
from specrouter.profiling.samples import USUAL_KEYS, Sample, sample_of
from specrouter.profiling.table_entries import table_entries

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab", ".psv")
_UNREAD = re.compile(
    r"\.(xlsx?|ods|numbers|parquet|arrow|docx?|rtf|pdf|ya?ml|toml|xml|html?|gz|zip)"
)
# A prompt may begin with a bracket too, but its line does not then end as one of JSON does.
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])(.*[\[\]{},"])?[ \t]*(\n|$)')
_FENCED = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)  # As copied from a chat.
_PARAGRAPH = re.compile(r"\S[ \t]*\n[ \t]*\S")
_GAP = re.compile(r"\S[ \t]*\n[ \t]*\n\s*\S")


def read_prompts(path: Path) -> list[Sample]:
    samples, empty, doubts = [], [], set[str]()
    for place, entry in _entries(path):
        try:
            sample = sample_of(entry, doubts)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise SetupError(
                f"{path}, {place}: no prompt here; give a string, or text under {USUAL_KEYS}"
            ) from error
        if sample.messages:
            samples.append(sample)
        else:
            empty.append(place)
    if not samples:
        raise SetupError(f"{path} holds no prompts")
    if empty:
        count = len(empty)
        log.warning(
            "%s: skipping %d in which the user says nothing, from %s", path, count, empty[0]
        )
    for doubt in sorted(doubts):
        log.warning("%s: %s", path, doubt)
    return samples


def _entries(path: Path) -> Entries:
    suffix = path.suffix.lower()
    if _UNREAD.fullmatch(suffix):
        raise SetupError(f"{path}: {suffix} files are not read; save it as CSV, JSON or plain text")
    text = _FENCED.sub(r"\1\2", read_text(path))
    if suffix in _JSON or _LOOKS_LIKE_JSON.match(text):
        return json_entries(path, text)
    if (rows := table_entries(path, text, expected=suffix in _TABLES)) is not None:
        return rows
    if _PARAGRAPH.search(text) and _GAP.search(text):
        log.warning(
            "%s: each line is a prompt; for prompts of several lines, use CSV or JSON", path
        )
    return [
        (f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()
    ]

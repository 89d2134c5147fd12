"""Builds a grammar in llguidance's Lark, rule by rule."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from specrouter.errors import RequestError, first_line
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.enforceable import make_enforceable
from specrouter.sampling.json_schema import Schema

MAX_GRAMMAR_BYTES = 256 << 10

_MOST_WARNINGS = 32
# A model may lay its JSON out as it likes, but cannot lose itself in endless white space.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}
_ANY_TEXT = "/(?s:.+)/"


class Lark:
    """Its methods return what may stand on the right-hand side of a rule."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = ()) -> None:
        """Free text does not hold the tokens of `markers`."""
        self.warnings: list[str] = []  # Of what is asked for and not enforced.
        self.param = ""  # The request's field that is being written,
        self._label, self._strict = "", False  # and of its latest schema.
        self._tokenizer = tokenizer
        self._markers = markers
        self._names: dict[tuple[str, str], str] = {}  # By kind and definition.
        self._room = MAX_GRAMMAR_BYTES

    def source(self, start: str) -> str:
        rules = (f"{name}{definition}" for (_, definition), name in self._names.items())
        return "\n".join([f"start: {start}", *rules, ""])

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", f"{options}: {body}")

    def terminal(self, body: str) -> str:
        return self._define("LEXEME", f": {body}")

    def reserve(self, size: int) -> None:
        """Allows for a rule that has a limit of its own."""
        self._room += size

    def text(self, text: str) -> str:
        """With a marker such as <tool_call> as its token, if it is one."""
        pieces = self._tokenizer.split_at_markers(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else quoted(p) for p in pieces) or '""'

    def prose(self) -> str:
        """Any text. llguidance reaches tokens such as <code> only by their ids."""
        words = self._tokenizer.added_words.items()
        ids = [str(token) for token, word in words if not any(word in m for m in self._markers)]
        return self.rule(f"({_ANY_TEXT} | <[{','.join(ids)}]>)*" if ids else f"{_ANY_TEXT}?")

    def until(self, marker: str) -> str:
        """Any text up to and with the marker, be that a token or spelt out."""
        ends = [self.rule(f"/(?s:.*)/ {quoted(marker)}", "[lazy]")]
        ends += {self.text(marker)} - {quoted(marker)}
        return self.rule(f"{self.prose()} ({' | '.join(ends)})")

    def json(self, schema: Schema) -> str:
        whole = schema.standalone()
        whole = whole if isinstance(whole, dict) else {"allOf": [whole]}
        return self.rule(f"%json {json.dumps(whole | {'x-guidance': _JSON_STYLE})}")

    def enforceable(self, schema: Any, strict: bool = False, label: str = "") -> Schema:
        """A copy of a schema, or of its JSON, that `json` can take. What it loses is a warning,
        or an error if it is `strict`. `label` tells it from others in the same field."""
        self._label, self._strict = f"{self.param}{label}", strict
        try:
            given = json.loads(schema) if isinstance(schema, str) else schema
            if not isinstance(given, Mapping):
                raise RequestError(f"{self._label} must be a JSON Schema object", self.param)
            if len(written := json.dumps(dict(given), allow_nan=False)) > MAX_GRAMMAR_BYTES:
                raise self.too_large()
            make_enforceable(copy := json.loads(written), self.forgo)
        except (TypeError, ValueError, RecursionError) as error:
            message = f"{self._label} is not valid JSON: {first_line(error)}"
            raise RequestError(message, self.param) from error
        return Schema(copy, copy)

    def forgo(self, keyword: str, place: str, cause: str) -> None:
        """Says that a keyword of the latest schema is not enforced."""
        subject = f"{self._label}: {keyword} at {place[:200]}"
        if self._strict:
            message = f"{subject} cannot be enforced: {cause}; remove it, or turn strict off"
            raise RequestError(message, self.param)
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(f"{subject} is not enforced: {cause}")

    def too_large(self) -> RequestError:
        return RequestError(
            f"{self.param} is larger than {MAX_GRAMMAR_BYTES >> 10} KiB", self.param
        )

    def _define(self, kind: str, definition: str) -> str:
        if (key := (kind, definition)) not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self._room -= len(definition)
            if self._room < 0:
                raise self.too_large()
        return self._names[key]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""How each API frames a stream and an error. The guards in front of the routes need that too."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]

_ANTHROPIC_KINDS = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
    504: "timeout_error",
}


def _as_it_is(status: int, body: Json) -> Json:
    return body


def _anthropics(status: int, body: Json) -> Json:
    error = body["error"]
    return {"type": "error", "error": error | {"type": _ANTHROPIC_KINDS.get(status, error["type"])}}


def _as_an_event(status: int, body: Json) -> Json:
    """The event has its fields at the top, and OpenAI's SDK raises only if it finds `error`."""
    return {**body["error"], "type": "error", **body}


def _ollamas(status: int, body: Json) -> Json:
    return {"error": body["error"]["message"]}


class Dialect(NamedTuple):
    # These two take a status and OpenAI's error object.
    error: Callable[[int, Json], Json] = _as_it_is
    stream_error: Callable[[int, Json], Json] = _as_it_is
    names_events: bool = False
    end: str = ""  # Of a stream.
    media_type: str = "text/event-stream"
    frame: str = "data: {}\n\n"
    waiting: str = ": waiting\n\n"  # Keeps a silent stream open, and means nothing to its reader.

    def event(self, data: Json, spell: Callable[[Json], str] = json.dumps) -> str:
        name = f"event: {data['type']}\n" if self.names_events else ""
        return name + self.frame.format(spell(data))

    def failure(self, status: int, body: Json) -> str:
        """The rest of a stream that has failed."""
        return self.event(self.stream_error(status, body)) + self.end


ANTHROPIC = Dialect(
    _anthropics, _anthropics, names_events=True, waiting='event: ping\ndata: {"type": "ping"}\n\n'
)
# Its clients parse every line, even an empty one, but JSON may begin with spaces.
OLLAMA = Dialect(_ollamas, _ollamas, media_type="application/x-ndjson", frame="{}\n", waiting=" ")
_BY_PATH = {
    "/v1/messages": ANTHROPIC,
    "/v1/responses": Dialect(stream_error=_as_an_event, names_events=True),
    "/api/": OLLAMA,
    "/completion": Dialect(),
    "/infill": Dialect(),
    "": Dialect(end="data: [DONE]\n\n"),
}


def dialect_of(path: str) -> Dialect:
    return next(dialect for start, dialect in _BY_PATH.items() if path.startswith(start))

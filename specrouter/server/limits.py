"""Bounds a body before any parser sees it."""

import asyncio

import numpy as np
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrouter.server.errors import error_response

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 100_000  # Each array or object takes far more memory parsed than as text.
# Parsing and validating hold the GIL, and so every stream, for as long as these take.
MAX_KEYS = 1 << 16
MAX_VALUES = 1 << 20
_UPLOAD_S = 60  # The largest body arrives within this at about 1 Mbit/s.
_SMALL_BYTES = 1 << 16  # Looked over in less time than a thread takes to start.


class BodyLimits:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            async with asyncio.timeout(_UPLOAD_S):
                body = await _read(scope, receive)
        except TimeoutError:
            body = error_response(408, f"the body did not arrive within {_UPLOAD_S} s")
        if isinstance(body, Response):
            return await body(scope, receive, send)
        scope = _as_json(scope)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        small = len(body) < _SMALL_BYTES
        refusal = _misshapen(body) if small else await asyncio.to_thread(_misshapen, body)
        return await (refusal or self._app)(scope, replay, send)


def _as_json(scope: Scope) -> Scope:
    """Ollama's own examples use `curl -d`, which calls the body a form. Any web page can send a
    form without asking, but a browser then adds `Origin`."""
    if not scope["path"].startswith("/api/") or "origin" in Headers(scope=scope):
        return scope
    others = [header for header in scope["headers"] if header[0] != b"content-type"]
    return {**scope, "headers": [*others, (b"content-type", b"application/json")]}


async def _read(scope: Scope, receive: Receive) -> bytes | Response:
    headers = Headers(scope=scope)
    if (encoding := headers.get("content-encoding", "").lower()) not in ("", "identity"):
        refusal = f"Content-Encoding {encoding[:20]} is not supported; send the body uncompressed"
        return error_response(415, refusal, headers={"Accept-Encoding": "identity"})
    announced, body = headers.get("content-length", ""), bytearray()
    while max(len(body), float(announced) if announced.isdecimal() else 0) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return Response(status_code=499)
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
            return bytes(body)
    return error_response(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def _misshapen(body: bytes) -> Response | None:
    if len(body) < _SMALL_BYTES and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return None
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{}:,'))
    marks = np.frombuffer(unescaped.translate(None, others), dtype=np.uint8)
    quotes = marks == ord('"')
    outside = marks[~(np.logical_xor.accumulate(quotes) | quotes)].tobytes()
    brackets = np.frombuffer(outside.translate(None, b":,"), dtype=np.uint8)
    for count, most, things in (
        (len(brackets) // 2, MAX_CONTAINERS, "arrays and objects"),
        (outside.count(b":"), MAX_KEYS, "keys"),
        (outside.count(b","), MAX_VALUES, "values"),
    ):
        if count > most:
            return error_response(400, f"the body has more than {most} {things}")
    if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        return error_response(400, f"the body nests more than {MAX_NESTING} levels deep")
    return None

"""Every failure, as OpenAI's error object or its API's own."""

import json
import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrouter.errors import BusyError, EngineError, RequestError, SpecRouterError
from specrouter.server.dialects import ANTHROPIC, dialect_of

log = logging.getLogger(__name__)
request_log = logging.getLogger("specrouter.requests")


class Overtime(EngineError):
    def __init__(self, limit_s: float) -> None:
        super().__init__(f"the request passed its limit of {limit_s:g} s")


class AsciiJSON(JSONResponse):
    """Survives any text, half of a surrogate pair included."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


class _Failure(Response):
    """Takes its form from the path that it answers."""

    def __init__(
        self, status: int, error: dict[str, Any], headers: Mapping[str, str] | None
    ) -> None:
        super().__init__(status_code=status)
        self._error = error
        self._extra_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = dialect_of(scope["path"]).error(self.status_code, self._error)
        await AsciiJSON(body, self.status_code, self._extra_headers)(scope, receive, send)


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe(error: SpecRouterError) -> tuple[int, dict[str, Any]]:
    """Its status, and its body."""
    if isinstance(error, RequestError):
        status = {"model_not_found": 404, "model_not_loaded": 409}.get(error.code or "", 400)
        return status, error_body(status, str(error), error.param, error.code)
    status = 429 if isinstance(error, BusyError) else 504 if isinstance(error, Overtime) else 500
    return status, error_body(status, str(error))


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    return _Failure(status, error_body(status, message, param, code), headers)


class Named:
    """Gives every response an `x-request-id`, each refusal a log line, and a fault of ours the
    usual error object."""

    def __init__(self, app: ASGIApp, count: Callable[[int], object]) -> None:
        self._app = app
        self._count = count  # Told each status of a client's route.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, started = f"req-{secrets.token_hex(12)}", 0
        scope.setdefault("state", {})["name"] = name

        async def named(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"], started = name, message["status"]
                if dialect_of(scope["path"]) is ANTHROPIC:
                    MutableHeaders(scope=message)["request-id"] = name
                if scope["path"].startswith(("/v1/", "/api/", "/completion", "/infill")):
                    self._count(started)
            elif 400 <= started < 499 and message.get("body"):
                _log_refusal(name, scope, started, message["body"])
            await send(message)

        try:
            await self._app(scope, receive, named)
        except Exception:
            if started or scope["type"] != "http":
                raise
            log.exception("%s failed", name)
            await error_response(500, f"internal error; the log has {name}")(scope, receive, named)


def _log_refusal(name: str, scope: Scope, status: int, body: bytes) -> None:
    """Without the error's message, which may quote the request."""
    fields = {"request": name, "status": status, "method": scope["method"][:16]}
    fields["path"] = scope["path"][:100]
    with suppress(ValueError, TypeError):  # CORS refuses in plain text, and Ollama's API in a line.
        error = json.loads(body)["error"]
        fields |= {key: error[key][:100] for key in ("param", "code") if error[key]}
    request_log.info("refused", extra={"fields": fields})


def install(app: FastAPI) -> None:
    @app.exception_handler(SpecRouterError)
    async def failed(_: Request, error: SpecRouterError) -> Response:
        status, body = describe(error)
        return _Failure(status, body, {"Retry-After": "1"} if status == 429 else None)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        if problem["type"] == "json_invalid" or len(problem["loc"]) < 2:
            return error_response(400, "the body must be a JSON object, sent as application/json")
        # Besides fields and indices, the path holds the names of a union's branches.
        path = [str(part) for part in problem["loc"][1:] if _is_field(part)]
        return error_response(400, f"{'.'.join(path)}: {problem['msg']}", str(problem["loc"][1]))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail, headers=error.headers)


def _is_field(part: str | int) -> bool:
    return isinstance(part, int) or (part.isidentifier() and part not in ("str", "int"))

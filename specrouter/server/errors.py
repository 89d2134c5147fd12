"""Every failure, as OpenAI's error object."""

import json
import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specrouter.errors import BusyError, EngineError, RequestError

log = logging.getLogger(__name__)


class Overtime(EngineError):
    """A request passed its time limit."""


def status_of(error: EngineError) -> int:
    return 429 if isinstance(error, BusyError) else 504 if isinstance(error, Overtime) else 500


class AsciiJSON(JSONResponse):
    """Survives any text, half of a surrogate pair included."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    return AsciiJSON(error_body(status, message, param, code), status, headers)


class Named:
    """Gives every response an `x-request-id`, and a fault of ours the usual error object."""

    def __init__(self, app: ASGIApp, count: Callable[[int], object]) -> None:
        self._app = app
        self._count = count  # Told each status of a client's route.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, started = f"req-{secrets.token_hex(12)}", False
        scope.setdefault("state", {})["name"] = name

        async def named(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"], started = name, True
                if scope["path"].startswith("/v1/"):
                    self._count(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, named)
        except Exception:
            if started or scope["type"] != "http":
                raise
            log.exception("%s failed", name)
            await error_response(500, f"internal error; the log has {name}")(scope, receive, named)


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def invalid(_: Request, error: RequestError) -> JSONResponse:
        status = 404 if error.code == "model_not_found" else 400
        return error_response(status, str(error), error.param, error.code)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        if problem["type"] == "json_invalid" or len(problem["loc"]) < 2:
            return error_response(400, "the body must be a JSON object, sent as application/json")
        # Besides fields and indices, the path holds the names of a union's branches.
        path = [str(part) for part in problem["loc"][1:] if _is_field(part)]
        return error_response(400, f"{'.'.join(path)}: {problem['msg']}", str(problem["loc"][1]))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> JSONResponse:
        return error_response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(EngineError)
    async def failed(_: Request, error: EngineError) -> JSONResponse:
        headers = {"Retry-After": "1"} if isinstance(error, BusyError) else None
        return error_response(status_of(error), str(error), headers=headers)


def _is_field(part: str | int) -> bool:
    return isinstance(part, int) or (part.isidentifier() and part not in ("str", "int"))

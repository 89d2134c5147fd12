"""Every failure, as OpenAI's error object."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from specrouter.errors import EngineError, RequestError


class AsciiJSON(JSONResponse):
    """Survives any text, half of a surrogate pair included."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error"}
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
        return error_response(500, str(error))


def _is_field(part: str | int) -> bool:
    return isinstance(part, int) or (part.isidentifier() and part not in ("str", "int"))

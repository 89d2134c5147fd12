"""The application: its routes, behind its guards."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware

from specrouter.engine.router import SpecRouter
from specrouter.server import errors, openapi
from specrouter.server.access import Access, Gate
from specrouter.server.admin_routes import admin_routes
from specrouter.server.limits import BodyLimits
from specrouter.server.openai_routes import openai_routes, tokenizer_routes

REQUEST_TIMEOUT_S = 3600.0


def create_app(
    router: SpecRouter,
    names: Sequence[str] = (),
    access: Access | None = None,
    request_timeout: float = REQUEST_TIMEOUT_S,
) -> FastAPI:
    """`names` are those that the model answers to, besides its id and the pool's name."""
    app = FastAPI(title="SpecRouter", version=version("specrouter"), redoc_url=None)
    access = access or Access()
    app.add_middleware(BodyLimits)  # The last one added is the outermost.
    app.add_middleware(Gate, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    errors.install(app)
    app.include_router(openai_routes(router, names, request_timeout))
    app.include_router(tokenizer_routes(router.pool))
    app.include_router(admin_routes(router))

    @app.get("/health", responses={503: {"description": "The engine has stopped."}})
    async def health() -> Response:
        if router.engine.is_running:
            return errors.AsciiJSON({"status": "ok"})
        return errors.error_response(503, "the engine has stopped")

    openapi.correct(app.openapi())
    return app

"""The application: its routes, behind its guards."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import Counter

from specrouter.engine.options import REQUEST_TIMEOUT_S
from specrouter.library import SpecRouter
from specrouter.monitoring.metrics import PREFIX
from specrouter.monitoring.settings import save_changes, starting_settings
from specrouter.server import errors, openapi
from specrouter.server.access import Access, Gate
from specrouter.server.admin_routes import admin_routes
from specrouter.server.apis.anthropic.routes import anthropic_routes
from specrouter.server.apis.llamacpp.routes import llamacpp_routes
from specrouter.server.apis.openai.routes import openai_routes, tokenizer_routes
from specrouter.server.apis.responses.routes import responses_routes
from specrouter.server.apis.service import Service
from specrouter.server.dashboard import FILES, dashboard_routes
from specrouter.server.engines import Engines, OneEngine
from specrouter.server.limits import BodyLimits
from specrouter.server.paths import UnderRoot, not_found


def create_app(
    router: SpecRouter,
    names: Sequence[str] = (),
    access: Access | None = None,
    request_timeout: float = REQUEST_TIMEOUT_S,
    state_file: Path | None = None,
) -> FastAPI:
    """`names` are those that the model answers to, besides its id and the pool's name.

    The operator's settings are kept in `state_file`, if there is one.
    """
    engines = OneEngine(router, starting_settings(state_file), partial(save_changes, state_file))
    return app_over(engines, client_routes(router, names, request_timeout), access or Access())


def client_routes(router: SpecRouter, names: Sequence[str], request_timeout: float) -> APIRouter:
    _ = router.pool.tokenizer.for_grammars  # Built on first use, it would stop every stream.
    routes, service = APIRouter(), Service(router, names, request_timeout)
    for api in (
        openai_routes,
        responses_routes,
        anthropic_routes,
        llamacpp_routes,
        tokenizer_routes,
    ):
        routes.include_router(api(service))
    return routes


def app_over(engines: Engines, clients: APIRouter, access: Access) -> FastAPI:
    def paths() -> list[str]:
        return [*app.openapi()["paths"], "/openapi.json", *FILES]

    app = FastAPI(
        title="SpecRouter",
        version=version("specrouter"),
        servers=[{"url": access.root_path}] if access.root_path else None,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.router.default = not_found(access.root_path, paths)
    responses = Counter(PREFIX + "http_responses", "By status.", ["status"], registry=None)
    for status in (200, 429, 500):  # So that the first of each shows as an increase.
        responses.labels(status)
    app.add_middleware(BodyLimits)  # The last one added is the outermost.
    app.add_middleware(Gate, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(errors.Named, count=lambda status: responses.labels(status).inc())
    if access.root_path:
        app.add_middleware(UnderRoot, root=access.root_path, paths=paths)
    errors.install(app)

    @app.get("/health", responses={503: {"description": "The engine has stopped."}})
    async def health() -> Response:
        if engines.can_serve:
            return errors.AsciiJSON({"status": "ok"})
        return errors.error_response(503, "the engine has stopped")

    for routes in (admin_routes(engines, responses), dashboard_routes(access.root_path), clients):
        app.include_router(routes)
    openapi.correct(app.openapi())
    return app

"""The application: its routes, behind its guards."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import Counter

from specrouter.catalogue.catalogue import Catalogue
from specrouter.catalogue.entry import only_entry
from specrouter.engine.options import REQUEST_TIMEOUT_S
from specrouter.library import SpecRouter
from specrouter.monitoring.metrics import PREFIX
from specrouter.monitoring.settings import save_changes, starting_settings
from specrouter.server import errors, openapi
from specrouter.server.access import Access, Gate
from specrouter.server.admin_routes import admin_routes
from specrouter.server.apis.anthropic.routes import anthropic_routes
from specrouter.server.apis.embeddings.routes import embedding_routes
from specrouter.server.apis.llamacpp.routes import llamacpp_routes
from specrouter.server.apis.models import Models
from specrouter.server.apis.ollama.routes import ollama_routes
from specrouter.server.apis.openai.routes import openai_routes
from specrouter.server.apis.openai.tokenizer_routes import tokenizer_routes
from specrouter.server.apis.responses.routes import responses_routes
from specrouter.server.dashboard import FILES, dashboard_routes
from specrouter.server.engines import OneEngine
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
    engine = OneEngine(router, starting_settings(state_file), partial(save_changes, state_file))
    return app_of(catalogue_of(engine, names), access, request_timeout)


def catalogue_of(engine: OneEngine, names: Sequence[str]) -> Catalogue[OneEngine]:
    pool, memo = engine.router.pool, engine.router.options.memo
    return Catalogue.fixed(only_entry(pool.spec, names, pool.source.files, memo), engine)


def app_of(
    catalogue: Catalogue[Any],
    access: Access | None = None,
    request_timeout: float = REQUEST_TIMEOUT_S,
) -> FastAPI:
    models = Models(catalogue, request_timeout)
    return app_over(models, client_routes(models), access or Access())


def client_routes(models: Models) -> APIRouter:
    routes = APIRouter()
    for api in (
        openai_routes,
        responses_routes,
        anthropic_routes,
        embedding_routes,
        ollama_routes,
        llamacpp_routes,
        tokenizer_routes,
    ):
        routes.include_router(api(models))
    return routes


def app_over(models: Models, clients: APIRouter, access: Access) -> FastAPI:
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
        if all(loaded.can_serve for loaded in models.catalogue.loaded.values()):
            return errors.AsciiJSON({"status": "ok"})
        return errors.error_response(503, "the engine has stopped")

    for routes in (admin_routes(models, responses), dashboard_routes(access.root_path), clients):
        app.include_router(routes)
    openapi.correct(app.openapi())
    return app

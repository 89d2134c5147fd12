"""The routes."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response

from specrouter.engine.checks import build_request
from specrouter.engine.reports import chain_report, profile_report
from specrouter.engine.router import SpecRouter
from specrouter.errors import RequestError
from specrouter.server import errors
from specrouter.server.access import Access, Gate
from specrouter.server.answering import Answer
from specrouter.server.replies import Reply
from specrouter.server.schemas import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody, PinBody


def create_app(
    router: SpecRouter, names: Sequence[str] = (), access: Access | None = None
) -> FastAPI:
    """`names` are those that the model answers to, besides its id and the pool's name."""
    app = FastAPI(title="SpecRouter", version=version("specrouter"), redoc_url=None)
    app.add_middleware(Gate, access=access or Access())
    errors.install(app)
    app.include_router(_openai_routes(router, names))
    app.include_router(_admin_routes(router))

    @app.get("/health")
    async def health() -> Response:
        if router.engine.is_running:
            return errors.AsciiJSON({"status": "ok"})
        return errors.error_response(503, "the engine has stopped")

    return app


def _openai_routes(router: SpecRouter, extra_names: Sequence[str]) -> APIRouter:
    routes, pool, started = APIRouter(prefix="/v1"), router.pool, int(time.time())
    root = pool.spec.target.model
    names = list(dict.fromkeys([*extra_names, root, pool.spec.name]))

    def answer(body: GenerationBody, scope: str) -> Response:
        if body.model not in (None, *names):
            message = f"that model is not served here; use {' or '.join(names)}"
            raise RequestError(message, "model", "model_not_found")
        prompts, settings = body.prompts(), body.settings()
        if len(prompts) * body.n > MAX_CHOICES:
            raise RequestError(f"prompts × n must be at most {MAX_CHOICES}", "n")
        built = [build_request(pool, prompt, scope=scope, **settings) for prompt in prompts]
        requests = [
            replace(request, choice=choice) for request in built for choice in range(body.n)
        ]
        return Answer(
            router.engine, requests, Reply(body, body.model or names[0], requests), body.stream
        )

    # These two are not async, so that they tokenise on a worker thread.
    @routes.post("/completions")
    def completions(body: CompletionBody, request: Request) -> Response:
        return answer(body, request.state.cache_scope)

    @routes.post("/chat/completions")
    def chat_completions(body: ChatBody, request: Request) -> Response:
        return answer(body, request.state.cache_scope)

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        card = {"object": "model", "created": started, "owned_by": "specrouter", "root": root}
        cards = [{"id": name, **card, "max_model_len": pool.context} for name in names]
        return {"object": "list", "data": cards}

    return routes


def _admin_routes(router: SpecRouter) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @routes.get("/chain")
    async def chain() -> dict[str, Any]:
        """The chain that is running, why, and the candidates."""
        return await asyncio.wrap_future(router.engine.call(chain_report))

    @routes.put("/chain")
    def pin(body: PinBody) -> dict[str, Any]:
        """Pins a chain, turns speculation off, or returns to auto."""
        router.pin(body.speculation)
        return router.chain()

    @routes.get("/profile")
    async def profile() -> dict[str, Any]:
        """Each model's latency, and each pair's acceptance and divergence."""
        return await asyncio.wrap_future(router.engine.call(profile_report))

    return routes

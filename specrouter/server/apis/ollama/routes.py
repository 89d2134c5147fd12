"""The routes of Ollama's API."""

import asyncio
import json
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from specrouter.errors import RequestError
from specrouter.server.answering import json_response
from specrouter.server.apis.embeddings.computing import compute, normalised, shortened
from specrouter.server.apis.models import Models
from specrouter.server.apis.ollama.cards import card_of, description_of
from specrouter.server.apis.ollama.replies import line_of, nanoseconds, timestamp
from specrouter.server.apis.ollama.schemas import (
    OllamaBody,
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingBody,
    OllamaGenerateBody,
    OllamaShowBody,
)
from specrouter.server.apis.ollama.translation import prepare_chat, prepare_generate
from specrouter.server.apis.reporting import warned
from specrouter.server.dialects import Json

_API_VERSION = "0.14.0"  # Clients compare it with the releases of Ollama that gave them features.
_FOR_EVER_S = 100 * 365 * 86400
_LINES: dict[int | str, Json] = {
    200: {
        "description": "Lines of JSON until one has `done`, or with `stream` false one object.",
        "content": {"application/x-ndjson": {}},
    }
}
_RESTART = "then restart `specrouter serve` with it among its models or in its --models-dir"
_INSTEAD = {
    "pull": f"download the model (`ollama pull` will do, with --models-dir ~/.ollama), {_RESTART}",
    "create": f"write a pool file, {_RESTART}; a system prompt and options go in each request",
    "copy": "write a pool file with the new name, or use --served-model-name",
    "push": "upload the model's file yourself",
    "delete": "remove the model from the arguments or the --models-dir of `specrouter serve`",
}


def ollama_routes(models: Models) -> APIRouter:
    routes, catalogue = APIRouter(prefix="/api"), models.catalogue

    async def answer(
        body: OllamaBody, request: Request, prepare: Callable[..., Any], asks: object
    ) -> Response:
        if asks:
            prepare = partial(prepare, arrived=time.monotonic())
            return models.answer(body, request, prepare, keep_alive_s=body.keep_alive)
        entry = models.find(body.model)
        if body.keep_alive == 0:
            catalogue.keep(entry, 0)
        else:
            async with models.using(entry, request, body.keep_alive):
                pass
        ending = {"done": True, "done_reason": "unload" if body.keep_alive == 0 else "load"}
        line = json.dumps(line_of(body, body.model or entry.name) | ending)
        return Response(line + "\n", media_type="application/json")

    @routes.post("/chat", responses=_LINES)
    async def chat(body: OllamaChatBody, request: Request) -> Response:
        return await answer(body, request, prepare_chat, body.messages)

    @routes.post("/generate", responses=_LINES)
    async def generate(body: OllamaGenerateBody, request: Request) -> Response:
        return await answer(body, request, prepare_generate, body.prompt or body.suffix)

    @routes.post("/embed")
    async def embed(body: OllamaEmbedBody, request: Request) -> Response:
        """Each vector has a length of 1."""
        entry, arrived = models.find(body.model, "embed"), time.monotonic()
        inputs = [body.input] if body.input and isinstance(body.input, str) else body.input
        async with models.using(entry, request, body.keep_alive) as embedder:
            reply = {"model": body.model or entry.name, "load_duration": nanoseconds(arrived)}
            if not inputs:
                return await json_response(lambda: reply | {"embeddings": []})
            vectors, tokens, cut = await compute(embedder, inputs, request, "input", body.truncate)
        vectors = normalised(shortened(vectors, body.dimensions))
        reply |= {"prompt_eval_count": tokens, "total_duration": nanoseconds(arrived)} | warned(cut)
        return await json_response(lambda: reply | {"embeddings": [v.tolist() for v in vectors]})

    @routes.post("/embeddings")
    async def embedding(body: OllamaEmbeddingBody, request: Request) -> Json:
        """The older route, for one text."""
        entry = models.find(body.model, "embed")
        async with models.using(entry, request, body.keep_alive) as embedder:
            if not body.prompt:
                return {"embedding": []}
            vectors, _, cut = await compute(embedder, [body.prompt], request, "prompt")
        return {"embedding": vectors[0].tolist()} | warned(cut)

    @routes.get("/tags")
    def tags() -> Json:
        """Every model, loaded or not."""
        return {"models": list(map(card_of, catalogue.entries))}

    @routes.get("/ps")
    async def running() -> Json:
        """The models that are loaded."""
        states = {
            entry: {
                "expires_at": timestamp(
                    time.time() + min(catalogue.seconds_left(entry), _FOR_EVER_S)
                ),
                "context_length": loaded.context,
                "size_vram": loaded.gpu_bytes,
            }
            for entry, loaded in catalogue.loaded.items()
        }
        return {"models": [await asyncio.to_thread(card_of, e) | s for e, s in states.items()]}

    @routes.post("/show")
    def show(body: OllamaShowBody) -> Json:
        entry = models.find(body.model or body.name)
        return description_of(entry, models.context_of(entry))

    @routes.get("/version")
    async def api_version() -> Json:
        """`version` is the release of Ollama whose clients are served."""
        return {"version": _API_VERSION, "specrouter": version("specrouter")}

    for verb, advice in _INSTEAD.items():
        method = "DELETE" if verb == "delete" else "POST"
        routes.add_api_route(f"/{verb}", _refusal(verb, advice), methods=[method], name=verb)
    return routes


def _refusal(verb: str, advice: str) -> Callable[[], Any]:
    async def refuse() -> Response:
        """Always a 400, which says what to do instead."""
        raise RequestError(f"a request cannot {verb} a model here; {advice}")

    return refuse

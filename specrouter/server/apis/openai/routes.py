"""Completions, chat and the list of models."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from specrouter.catalogue.entry import Entry
from specrouter.server import openapi
from specrouter.server.apis.models import Models
from specrouter.server.apis.openai.schemas import (
    ChatBody,
    CompletionBody,
)
from specrouter.server.apis.openai.translation import (
    count_choices,
    prepare_chat,
    prepare_completion,
)


def openai_routes(models: Models) -> APIRouter:
    routes, started = APIRouter(prefix="/v1"), int(time.time())

    def card(name: str, entry: Entry) -> dict[str, Any]:
        fields = {"object": "model", "created": started, "owned_by": "specrouter"}
        return {"id": name, **fields, "root": entry.root, "max_model_len": models.context_of(entry)}

    @routes.post("/completions", responses=openapi.streamable(openapi.Completion))
    async def completions(body: CompletionBody, request: Request) -> Response:
        return models.answer(body, request, prepare_completion, count_choices(body))

    @routes.post("/chat/completions", responses=openapi.streamable(openapi.ChatCompletion))
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return models.answer(body, request, prepare_chat, body.n)

    @routes.get("/models", response_model=openapi.ModelList)
    async def model_list() -> Any:
        """Every model, loaded or not."""
        cards = [card(name, entry) for entry in models.catalogue.entries for name in entry.shown]
        return {"object": "list", "data": cards}

    @routes.get("/models/{name:path}", response_model=openapi.ModelCard)
    async def model(name: str) -> Any:
        return card(name, models.find(name))

    return routes

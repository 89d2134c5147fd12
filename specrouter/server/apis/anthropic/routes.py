"""The routes of the Messages API."""

from fastapi import APIRouter, Request, Response

from specrouter.server import openapi
from specrouter.server.apis.anthropic.schemas import AnsweringMessage, CountBody, MessagesBody
from specrouter.server.apis.anthropic.translation import conversation_of, prepare_message
from specrouter.server.apis.models import Models


def anthropic_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    events = "events from `message_start` to `message_stop`"

    @routes.post("/messages", responses=openapi.streamable(AnsweringMessage, events))
    async def messages(body: MessagesBody, request: Request) -> Response:
        return models.answer(body, request, prepare_message)

    @routes.post("/messages/count_tokens")
    async def count_tokens(body: CountBody) -> dict[str, int]:
        tokens = await models.ask(body.model, lambda pool: pool.tokens_of(conversation_of(body)))
        return {"input_tokens": len(tokens)}

    return routes

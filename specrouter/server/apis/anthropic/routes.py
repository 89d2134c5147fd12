"""The routes of the Messages API."""

from fastapi import APIRouter, Request, Response

from specrouter.server import openapi
from specrouter.server.apis.anthropic.schemas import AnsweringMessage, CountBody, MessagesBody
from specrouter.server.apis.anthropic.translation import conversation_of, prepare_message
from specrouter.server.apis.service import Service


def anthropic_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    events = "events from `message_start` to `message_stop`"

    @routes.post("/messages", responses=openapi.streamable(AnsweringMessage, events))
    async def messages(body: MessagesBody, request: Request) -> Response:
        return service.answer(body, request, prepare_message)

    @routes.post("/messages/count_tokens")
    def count_tokens(body: CountBody) -> dict[str, int]:
        service.check_name(body.model)
        return {"input_tokens": len(service.tokens_of(conversation_of(body)))}

    return routes

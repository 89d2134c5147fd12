"""The routes of the Responses API."""

from fastapi import APIRouter, Request, Response

from specrouter.server import openapi
from specrouter.server.apis.models import Models
from specrouter.server.apis.responses.schemas import InputBody, ModelResponse, ResponsesBody
from specrouter.server.apis.responses.translation import (
    conversation_of,
    prepare_response,
    refuse_stored,
)


def responses_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/responses", responses=openapi.streamable(ModelResponse, "`response.*` events"))
    async def responses(body: ResponsesBody, request: Request) -> Response:
        return models.answer(body, request, prepare_response)

    @routes.post("/responses/input_tokens")
    async def input_tokens(body: InputBody) -> dict[str, str | int]:
        tokens = await models.ask(body.model, lambda pool: pool.tokens_of(conversation_of(body)[0]))
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    async def stored_response(name: str) -> Response:
        """Always a 400: nothing is stored."""
        refuse_stored(None)

    for method in ("GET", "POST", "DELETE"):
        routes.add_api_route("/responses/{name:path}", stored_response, methods=[method])
    return routes

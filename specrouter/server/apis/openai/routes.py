"""The routes that clients use. Those that tokenise do it on a worker thread."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from specrouter.engine.request import Request as EngineRequest
from specrouter.errors import RequestError
from specrouter.intake.checks import check_tokens
from specrouter.library import SpecRouter
from specrouter.models.pool import Pool
from specrouter.server import openapi
from specrouter.server.answering import Answer
from specrouter.server.apis.openai.replies import OpenAiReply
from specrouter.server.apis.openai.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from specrouter.server.apis.openai.translation import (
    count_choices,
    for_template,
    refuse_unsupported,
    requests_of,
)
from specrouter.server.errors import AsciiJSON

_MOST_TOKENS = 1 << 18  # For /tokenize and /detokenize, or the context if that is longer.


def openai_routes(router: SpecRouter, extra_names: Sequence[str], timeout_s: float) -> APIRouter:
    routes, pool, started = APIRouter(prefix="/v1"), router.pool, int(time.time())
    root = pool.spec.target.model
    names = list(dict.fromkeys([*extra_names, root, pool.spec.name]))

    def check_name(name: str | None) -> None:
        if name not in (None, *names):
            message = f"that model is not served here; use {' or '.join(names)}"
            raise RequestError(message, "model", "model_not_found")

    def card(name: str) -> dict[str, Any]:
        fields = {"object": "model", "created": started, "owned_by": "specrouter", "root": root}
        return {"id": name, **fields, "max_model_len": pool.context}

    def answer(body: CompletionBody | ChatBody, request: Request) -> Response:
        def prepare() -> tuple[list[EngineRequest], OpenAiReply]:
            requests = requests_of(body, pool, request.state.cache_scope, request.state.name)
            return requests, OpenAiReply(body, body.model or names[0], requests, pool)

        check_name(body.model)
        return Answer(router, prepare, count_choices(body), body.stream, timeout_s)

    @routes.post("/completions", responses=openapi.streamable(openapi.Completion))
    async def completions(body: CompletionBody, request: Request) -> Response:
        return answer(body, request)

    @routes.post("/chat/completions", responses=openapi.streamable(openapi.ChatCompletion))
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return answer(body, request)

    @routes.get("/models", response_model=openapi.ModelList)
    async def models() -> Any:
        return {"object": "list", "data": list(map(card, names))}

    @routes.get("/models/{name:path}", response_model=openapi.ModelCard)
    async def model(name: str) -> Any:
        check_name(name)
        return card(name)

    return routes


def tokenizer_routes(pool: Pool) -> APIRouter:
    routes, tokenizer, most = APIRouter(), pool.tokenizer, max(_MOST_TOKENS, pool.context)

    @routes.post("/tokenize", response_model=openapi.Tokenized)
    def tokenize(body: TokenizeBody) -> Response:
        refuse_unsupported(body)
        if body.messages and body.prompt is None:
            messages = list(map(for_template, body.messages))
            tokens = tokenizer.encode_chat(messages, body.chat_template_kwargs, None, most)
        elif body.prompt is not None and not body.messages:
            tokens = tokenizer.encode(body.prompt, most, body.add_special_tokens)
        else:
            raise RequestError("give either prompt or messages", "prompt")
        if len(tokens) > most:
            raise RequestError(f"the text has more than {most} tokens; send it in parts", "prompt")
        return AsciiJSON({"count": len(tokens), "max_model_len": pool.context, "tokens": tokens})

    @routes.post("/detokenize", response_model=openapi.Detokenized)
    def detokenize(body: DetokenizeBody) -> Any:
        if len(body.tokens) > most:
            raise RequestError(f"there are more than {most} tokens; send them in parts", "tokens")
        check_tokens("tokens", body.tokens, pool.source.architecture.vocabulary)
        return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """The special tokens and the chat template."""
        return tokenizer.describe()

    return routes

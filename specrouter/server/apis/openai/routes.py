"""Completions, chat, models and the tokenizer. Routes that tokenise do it on a worker thread."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from specrouter.errors import RequestError
from specrouter.intake.sampling import check_tokens
from specrouter.server import openapi
from specrouter.server.apis.openai.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from specrouter.server.apis.openai.translation import (
    conversation_of,
    count_choices,
    prepare_chat,
    prepare_completion,
)
from specrouter.server.apis.service import Service
from specrouter.server.apis.spellings import refuse_unsupported
from specrouter.server.errors import AsciiJSON

_SHAPE_A_PROMPT = {"chat_template", "documents", "suffix", "truncate_prompt_tokens"}


def openai_routes(service: Service) -> APIRouter:
    routes, pool, started = APIRouter(prefix="/v1"), service.pool, int(time.time())

    def card(name: str) -> dict[str, Any]:
        fields = {"object": "model", "created": started, "owned_by": "specrouter"}
        return {"id": name, **fields, "root": pool.spec.target.model, "max_model_len": pool.context}

    @routes.post("/completions", responses=openapi.streamable(openapi.Completion))
    async def completions(body: CompletionBody, request: Request) -> Response:
        return service.answer(body, request, prepare_completion, count_choices(body))

    @routes.post("/chat/completions", responses=openapi.streamable(openapi.ChatCompletion))
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return service.answer(body, request, prepare_chat, body.n)

    @routes.get("/models", response_model=openapi.ModelList)
    async def models() -> Any:
        return {"object": "list", "data": list(map(card, service.names))}

    @routes.get("/models/{name:path}", response_model=openapi.ModelCard)
    async def model(name: str) -> Any:
        service.check_name(name)
        return card(name)

    return routes


def tokenizer_routes(service: Service) -> APIRouter:
    routes, pool, most = APIRouter(), service.pool, service.most_tokens
    tokenizer = pool.tokenizer

    def with_piece(token: int) -> dict[str, Any]:
        """Part of a character is given as its bytes."""
        data = tokenizer.bytes_of(token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    @routes.post("/tokenize", response_model=openapi.Tokenized)
    def tokenize(body: TokenizeBody) -> Response:
        refuse_unsupported(body, _SHAPE_A_PROMPT)
        text = body.content if body.prompt is None else body.prompt
        if body.messages and text is None:
            tokens = service.tokens_of(conversation_of(body, body.messages))
        elif text is not None and not (body.messages or body.tools):
            added = body.add_special_tokens
            if added is None:  # vLLM adds them unless it is told not to, and llama.cpp if told to.
                added = body.prompt is not None or body.add_special
            text = text if body.parse_special else tokenizer.as_text(text, most, "prompt")
            tokens = service.countable(tokenizer.encode(text, most, added))
        else:
            raise RequestError("give either prompt, or messages and any tools", "prompt")
        listed = list(map(with_piece, tokens)) if body.with_pieces else tokens
        return AsciiJSON({"count": len(tokens), "max_model_len": pool.context, "tokens": listed})

    @routes.post("/detokenize", response_model=openapi.Detokenized)
    def detokenize(body: DetokenizeBody) -> Any:
        if len(body.tokens) > most:
            raise RequestError(f"there are more than {most} tokens; send them in parts", "tokens")
        check_tokens("tokens", body.tokens, pool.source.architecture.vocabulary)
        text = tokenizer.decode(body.tokens, skip_special_tokens=False)
        return {"prompt": text, "content": text}  # vLLM's name, and llama.cpp's.

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """The special tokens and the chat template."""
        return tokenizer.describe()

    return routes

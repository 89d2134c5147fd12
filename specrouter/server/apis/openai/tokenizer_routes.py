"""The tokenizer's routes, as vLLM and llama.cpp have them."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from specrouter.errors import RequestError
from specrouter.intake.sampling import check_tokens
from specrouter.models.tokenizer import Tokenizer
from specrouter.server import openapi
from specrouter.server.apis.models import Models
from specrouter.server.apis.openai.schemas import DetokenizeBody, TokenizeBody
from specrouter.server.apis.openai.translation import conversation_of
from specrouter.server.apis.service import Service
from specrouter.server.apis.spellings import refuse_unsupported
from specrouter.server.errors import AsciiJSON

_SHAPE_A_PROMPT = {"chat_template", "documents", "suffix", "truncate_prompt_tokens"}


def tokenizer_routes(models: Models) -> APIRouter:
    routes = APIRouter()
    chosen = models.among_several

    @routes.post("/tokenize", response_model=openapi.Tokenized)
    async def tokenize(body: TokenizeBody) -> Response:
        return await models.ask(chosen(body.model), partial(_tokenize, body))

    @routes.post("/detokenize", response_model=openapi.Detokenized)
    async def detokenize(body: DetokenizeBody) -> Any:
        return await models.ask(chosen(body.model), partial(_detokenize, body))

    @routes.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> dict[str, Any]:
        """The special tokens and the chat template."""
        return await models.ask(chosen(model), lambda service: service.pool.tokenizer.describe())

    return routes


def _tokenize(body: TokenizeBody, service: Service) -> Response:
    refuse_unsupported(body, _SHAPE_A_PROMPT)
    tokenizer, most = service.pool.tokenizer, service.most_tokens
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
    listed = [_with_piece(tokenizer, token) for token in tokens] if body.with_pieces else tokens
    return AsciiJSON(
        {"count": len(tokens), "max_model_len": service.pool.context, "tokens": listed}
    )


def _with_piece(tokenizer: Tokenizer, token: int) -> dict[str, Any]:
    """Part of a character is given as its bytes."""
    data = tokenizer.bytes_of(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


def _detokenize(body: DetokenizeBody, service: Service) -> dict[str, str]:
    if len(body.tokens) > (most := service.most_tokens):
        raise RequestError(f"there are more than {most} tokens; send them in parts", "tokens")
    check_tokens("tokens", body.tokens, service.pool.source.architecture.vocabulary)
    text = service.pool.tokenizer.decode(body.tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}  # vLLM's name, and llama.cpp's.

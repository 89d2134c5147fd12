"""Turns a job into the engine's requests and their reply, as the server's routes do a body."""

import json
from collections.abc import Callable
from dataclasses import astuple, dataclass
from hashlib import sha256
from typing import Any

from pydantic import ValidationError

from specrouter.batch.jobs import CHAT, COMPLETIONS, RESPONSES, Job
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake.checks import NO_LIMIT
from specrouter.intake.compiler import compile_grammar
from specrouter.library import SpecRouter
from specrouter.server.answering import Reply
from specrouter.server.apis.bodies import GenerationBody
from specrouter.server.apis.openai.schemas import ChatBody, CompletionBody
from specrouter.server.apis.openai.translation import (
    count_choices,
    prepare_chat,
    prepare_completion,
)
from specrouter.server.apis.responses.schemas import ResponsesBody
from specrouter.server.apis.responses.translation import prepare_response
from specrouter.server.apis.service import Order
from specrouter.server.apis.spellings import settings_of

Prepared = tuple[list[Request], Reply]

_ROUTES: dict[str, tuple[type[GenerationBody], Callable[[Any, Order], Prepared]]] = {
    CHAT: (ChatBody, prepare_chat),
    COMPLETIONS: (CompletionBody, prepare_completion),
    RESPONSES: (ResponsesBody, prepare_response),
}


@dataclass(frozen=True)
class Settings:
    """The command's. They apply to each job that has none of its own."""

    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None

    def digest(self, router: SpecRouter) -> str:
        """Of all that shapes an answer, apart from its job. Drafters do not."""
        pool = router.pool
        model = pool.models[pool.target].placement.fingerprint, pool.tokenizer.chat_template
        options = router.options.kv_dtype, router.options.max_model_len
        shaping = [*astuple(self), *model, *options, router.defaults]
        return sha256(json.dumps(shaping).encode()).hexdigest()[:8]


def prepare(job: Job, settings: Settings, router: SpecRouter) -> Prepared:
    pool = router.pool
    url, given = job.url, job.body
    if job.index is not None:
        url, given = _from_prompt(job.body["messages"], settings, pool.tokenizer.can_chat)
    if url not in _ROUTES:
        raise RequestError(f"a batch takes only these as url: {', '.join(_ROUTES)}", "url")
    schema, translate = _ROUTES[url]
    usual = {name: getattr(settings, name) for name in ("max_tokens", "temperature", "seed")}
    fields = usual | {name: value for name, value in given.items() if value is not None}
    body = _validated(schema, fields | {"stream": False})
    if isinstance(body, CompletionBody):
        count_choices(body)
    ordered = settings_of(body) | {"defaults": router.defaults}
    requests, reply = translate(body, Order(pool, pool.spec.target.model, job.place, ordered))
    for grammar in {request.grammar for request in requests if request.grammar}:
        compile_grammar(grammar, pool.tokenizer)
    return requests, reply


def _from_prompt(
    messages: list[dict[str, str]], settings: Settings, can_chat: bool
) -> tuple[str, dict[str, Any]]:
    """As in `specrouter generate`, a model with no chat template continues the text."""
    if settings.system and all(message["role"] != "system" for message in messages):
        messages = [{"role": "system", "content": settings.system}, *messages]
    if can_chat or messages[1:]:
        return CHAT, {"messages": messages}
    ceiling = settings.max_tokens or NO_LIMIT
    return COMPLETIONS, {"prompt": messages[0]["content"], "n_predict": ceiling}


def _validated(schema: type[GenerationBody], fields: dict[str, Any]) -> GenerationBody:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        param = str(problem["loc"][0]) if problem["loc"] else "body"
        raise RequestError(f"{param}: {problem['msg']}", param) from error

"""What every API's routes do alike: know the model's names, and carry a body to the engine."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from specrouter.chat.conversation import Conversation
from specrouter.chat.turn import Turn
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake.checks import Prompt, check_request
from specrouter.intake.grammars import Shape
from specrouter.library import SpecRouter
from specrouter.models.pool import Pool
from specrouter.server.answering import Answer, Reply
from specrouter.server.apis.bodies import GenerationBody
from specrouter.server.apis.spellings import aliases_in, settings_of

_MOST_TOKENS = 1 << 18
_LONGEST_NAME = 256  # That a pattern matches. Every chunk of a stream repeats the name.


def most_counted(pool: Pool) -> int:
    """The most tokens of a text that are worked out."""
    return max(_MOST_TOKENS, pool.context)


@dataclass(frozen=True)
class Order:
    """One call of a route. It is worked on away from the server's loop."""

    pool: Pool
    model: str  # As the reply is to name it.
    name: str  # For logs.
    settings: dict[str, Any]

    def turn(self, conversation: Conversation) -> Turn:
        return conversation.turn(self.pool.tokenizer, self.pool.context)

    def request(self, prompt: Prompt | Turn, shapes: Sequence[Shape] = (), **more: Any) -> Request:
        settings = self.settings | more
        settings["shapes"] = [*settings["shapes"], *shapes]
        return check_request(self.pool, prompt, name=self.name, **settings)


class Service:
    def __init__(self, router: SpecRouter, extra_names: Sequence[str], timeout_s: float) -> None:
        self.pool = router.pool
        self._patterns = [name for name in extra_names if "*" in name or "?" in name]
        plain = [name for name in extra_names if name not in self._patterns]
        self.names = list(dict.fromkeys([*plain, self.pool.spec.target.model, self.pool.spec.name]))
        self.most_tokens = most_counted(self.pool)
        self.defaults = router.defaults  # Of sampling.
        self.max_running = router.options.max_running
        self._router = router
        self._timeout_s = timeout_s

    def check_name(self, name: str | None) -> None:
        if name is None or name in self.names:
            return
        if len(name) > _LONGEST_NAME or not any(fnmatchcase(name, p) for p in self._patterns):
            message = (
                f"that model is not served here; use {' or '.join(self.names + self._patterns)}"
            )
            raise RequestError(message, "model", "model_not_found")

    def answer(
        self,
        body: GenerationBody,
        http: HttpRequest,
        prepare: Callable[[Any, Order], tuple[list[Request], Reply]],
        choices: int = 1,
    ) -> Response:
        """`prepare` takes the body."""

        def prepared() -> tuple[list[Request], Reply]:
            client = scope = http.state.cache_scope
            if body.cache_salt:
                scope = hashlib.sha256(ascii((scope, body.cache_salt)).encode()).hexdigest()
            with _as_spelt(body.own_names | aliases_in(body)):
                settings = settings_of(body) | {"scope": scope, "client": client}
                settings["defaults"] = self.defaults
                model = body.model or self.names[0]
                return prepare(body, Order(self.pool, model, http.state.name, settings))

        self.check_name(body.model)
        return Answer(self._router, prepared, choices, body.stream, self._timeout_s)

    def tokens_of(self, conversation: Conversation) -> list[int]:
        """The prompt that it would be answered from."""
        return self.countable(conversation.turn(self.pool.tokenizer, self.most_tokens).prompt)

    def countable(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.most_tokens:
            message = f"the text has more than {self.most_tokens} tokens; send it in parts"
            raise RequestError(message, "prompt")
        return tokens


@contextmanager
def _as_spelt(names: dict[str, str]) -> Iterator[None]:
    """An error names a field as the client did."""
    try:
        yield
    except RequestError as error:
        if not error.param or error.param not in names:
            raise
        spelt, (first, space, rest) = names[error.param], str(error).partition(" ")
        message = (spelt if first == error.param else first) + space + rest
        raise RequestError(message, spelt, error.code) from error

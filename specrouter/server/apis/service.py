"""What every API does alike with a loaded pool: make requests of a body, and count tokens."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request as HttpRequest

from specrouter.chat.conversation import Conversation
from specrouter.chat.turn import Turn
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake.checks import Prompt, check_request
from specrouter.intake.grammars import Shape
from specrouter.library import SpecRouter
from specrouter.models.pool import Pool
from specrouter.server.answering import Reply
from specrouter.server.apis.bodies import GenerationBody
from specrouter.server.apis.spellings import aliases_in, settings_of

_MOST_TOKENS = 1 << 18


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
    def __init__(self, router: SpecRouter) -> None:
        self.pool = router.pool
        self.most_tokens = most_counted(self.pool)
        self.defaults = router.defaults  # Of sampling.
        self.max_running = router.options.max_running

    def prepare(
        self,
        body: GenerationBody,
        http: HttpRequest,
        model: str,
        translate: Callable[[Any, Order], tuple[list[Request], Reply]],
    ) -> tuple[list[Request], Reply]:
        """`translate` takes the body."""
        client = scope = http.state.cache_scope
        if body.cache_salt:
            scope = hashlib.sha256(ascii((scope, body.cache_salt)).encode()).hexdigest()
        with _as_spelt(body.own_names | aliases_in(body)):
            settings = settings_of(body) | {"scope": scope, "client": client}
            settings["defaults"] = self.defaults
            return translate(body, Order(self.pool, model, http.state.name, settings))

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

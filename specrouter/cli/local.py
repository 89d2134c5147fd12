"""Answers from a pool in this process."""

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from specrouter.chat.conversation import Conversation
from specrouter.chat.events import Event, Reasoning, Text
from specrouter.cli.answers import Messages, Piece
from specrouter.library import SpecRouter


class Local:
    def __init__(self, router: SpecRouter, settings: Mapping[str, Any]) -> None:
        self.name = router.pool.spec.name
        self.can_chat = router.pool.tokenizer.can_chat
        self._router = router
        self._settings = settings

    def stream(self, prompt: str | Messages) -> Generator[Piece, None, None]:
        pool, parser = self._router.pool, None
        if not isinstance(prompt, str):
            parser = Conversation(messages=prompt).turn(pool.tokenizer, pool.context).parser()
        with closing(self._router.stream(prompt, **self._settings)) as outputs:
            for output in outputs:
                text, reason = output.text, output.finish_reason
                events: list[Event] = parser.feed(text, reason) if parser else [Text(text)]
                yield Piece(
                    "".join(event.text for event in events if isinstance(event, Text)),
                    "".join(event.text for event in events if isinstance(event, Reasoning)),
                    output.proposers,
                    reason,
                    output.metrics.report()["chains"] if output.metrics else (),
                )

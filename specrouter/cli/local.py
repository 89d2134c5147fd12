"""Answers from a pool in this process."""

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from specrouter.cli.answers import Messages, Piece
from specrouter.library import SpecRouter


class Local:
    def __init__(self, router: SpecRouter, settings: Mapping[str, Any]) -> None:
        self.name = router.pool.spec.name
        self.can_chat = router.pool.tokenizer.can_chat
        self._router = router
        self._settings = dict(settings)
        self._settings["ceiling"] = self._settings.pop("max_tokens")  # It need not fit the context.

    def stream(self, prompt: str | Messages) -> Generator[Piece, None, None]:
        with closing(self._router.stream(prompt, **self._settings)) as outputs:
            for output in outputs:
                chains = output.metrics.report()["chains"] if output.metrics else ()
                yield Piece(
                    output.content, output.thinking, output.proposers, output.finish_reason, chains
                )

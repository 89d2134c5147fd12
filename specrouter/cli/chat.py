"""`specrouter chat`"""

import logging
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from specrouter.cli import flags
from specrouter.cli.answers import Answerer, Messages
from specrouter.cli.display import Display
from specrouter.cli.local_or_remote import answerer_for
from specrouter.cli.terminal import printable
from specrouter.errors import RequestError, SetupError, SpecRouterError
from specrouter.files import decoded

log = logging.getLogger(__name__)

_HELP = (
    "Enter sends, and Alt-Enter adds a line. Ctrl-C stops an answer. "
    "/clear forgets the conversation, and /exit or Ctrl-D leaves."
)


def chat(
    command: typer.Context,
    model: Annotated[str | None, typer.Argument(help=flags.POOL_HELP)] = None,
    pool: Annotated[str | None, flags.option("--pool", "The same as the argument.")] = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    url: flags.Url = None,
    api_key: flags.ClientKey = None,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    quiet: flags.Quiet = False,
    colour: flags.Colour = False,
    max_model_len: flags.MaxModelLen = None,
    kv_memory: flags.KvMemory = None,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    kv_dtype: flags.KvDtype = "auto",
    hub_kernels: flags.HubKernels = False,
    state_dir: flags.StateDir = None,
) -> None:
    """Hold a conversation. From a pipe, each line is a message."""
    with answerer_for(command) as answerer:
        if not answerer.can_chat:
            raise SetupError(
                f"{answerer.name} has no chat template; choose an instruction-tuned model, or use "
                "`specrouter generate`"
            )
        talk = _Talk(answerer, Display(colour, quiet), system)
        if sys.stdin and sys.stdin.isatty():
            log.info("Chatting with %s. %s", printable(answerer.name), _HELP)
            _converse(talk)
        elif sys.stdin:
            for message in _piped():
                talk.say(message)


class _Talk:
    def __init__(self, answerer: Answerer, display: Display, system: str | None) -> None:
        self.history: Messages = []  # The user's message, then its answer, and so on.
        self._opening = [{"role": "system", "content": system}] if system else []
        self._answerer = answerer
        self._display = display

    def say(self, message: str) -> None:
        """An answer that is stopped stays in the history, as far as it came."""
        asked = {"role": "user", "content": message}
        kept = self.history
        try:
            while not self._fits([*kept, asked]):
                kept = kept[2 * -(-len(kept) // 4) :]  # Half, so that later turns have room too.
        finally:
            if answer := self._display.answer:
                if lost := len(self.history) - len(kept):
                    log.warning("The context was full, so the oldest %d messages are gone", lost)
                self.history = [*kept, asked, {"role": "assistant", "content": answer}]
        if self._display.was_cut:
            log.info("The answer was cut short, by --max-tokens or by the end of the context")
        self._display.report(err=True)

    def _fits(self, messages: Messages) -> bool:
        """Answers them, unless they are too long and some can be left out."""
        try:
            self._display.show(self._answerer.stream([*self._opening, *messages]))
        except RequestError as error:
            if error.code == "context_length_exceeded" and messages[1:]:
                return False
            raise
        return True


def _converse(talk: _Talk) -> None:
    from specrouter.cli.keyboard import typed_messages

    for message in typed_messages():
        match message.strip().lower():
            case "/exit" | "/quit" | "/bye":
                return
            case "/clear":
                talk.history = []
                log.info("The conversation is forgotten")
            case "/help" | "/?":
                typer.echo(_HELP, err=True)
            case _:
                try:
                    talk.say(message)
                except KeyboardInterrupt:
                    log.info("Stopped")
                except SpecRouterError as error:
                    log.error("Error: %s", printable(str(error)))


def _piped() -> Iterator[str]:
    """A pipe's lines are answered as they come. A file is read whole, as it may be UTF-16."""
    stream = sys.stdin.buffer
    for number, data in enumerate([stream.read()] if stream.seekable() else stream, 1):
        yield from filter(str.strip, decoded(data, "standard input", number).split("\n"))

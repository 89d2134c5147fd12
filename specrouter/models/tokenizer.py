"""Text and chat messages into tokens, and tokens into text."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from typing import Any, Literal

from specrouter.errors import RequestError, SetupError, first_line
from specrouter.models import markers

_CUT_TOKENS = 64  # Cutting a text adds fewer tokens than this at the cut.
_CAUSE_CHARACTERS = 200  # After more than this, transformers' errors quote the conversation.

# What follows a chat's last message: a new turn, nothing, or more of that message's field.
Ending = Literal["turn", "nothing", "content", "reasoning_content"]


class Tokenizer:
    """Goes to the Rust tokenizer directly: transformers' wrapper is not safe across threads."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        end_tokens: frozenset[int],
        chat_template: str | None = None,
    ) -> None:
        self._wrapper = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages"}
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {token: each.content for token, each in added.items()}
        self.special = frozenset(token for token, each in added.items() if each.special)
        if chat_template is not None:
            tokenizer.chat_template = chat_template
        # How the checkpoint says that its answers are to be read, if it does.
        self.response_template: Any = getattr(tokenizer, "response_template", None)
        self._markers = markers.prepare(self._backend, self.chat_template)
        if chat_template is not None:
            try:
                self.render_chat([{"role": "user", "content": "Hello"}])
            except RequestError as error:
                raise SetupError(f"--chat-template cannot be used: {error}") from error

    def encode(
        self, text: str, most: int = 2**40, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        """All of the text's tokens or, if there are more than `most`, only some more than that.

        Tokenising takes far more memory than the text does, so a long text is tried in parts.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{param} holds half of a surrogate pair", param) from error
        size = 2 * (most + _CUT_TOKENS)
        while True:
            # Only the batch call releases the GIL.
            [encoding] = self._backend.encode_batch_fast([text[:size]], False, add_special_tokens)
            if size >= len(text) or len(encoding) > most + _CUT_TOKENS:
                return list(encoding.ids)
            size *= 4

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        most: int = 2**40,
        ending: Ending = "turn",
        spoken: Collection[str] = (),
        add_special_tokens: bool = False,
    ) -> list[int]:
        """As `encode`. Only the markers that the template itself writes become control tokens,
        and in an assistant's text those that are `spoken`."""
        text = self.render_chat(messages, variables, tools, ending)
        tokens = self.encode(text, most, add_special_tokens, "messages")
        if len(tokens) > most:
            return tokens
        found = {token: self._markers[token] for token in self._markers.keys() & tokens}
        # Markers that are not special, such as <think>, are part of what the model itself says.
        said = {m for token, m in found.items() if token not in self.special or m in spoken}

        def guarded(guard: Callable[[Collection[str]], markers.Guard]) -> str:
            theirs = guard(found.values())
            assistants = markers.sparing(theirs, said)
            parts: list[Any] = [
                [
                    markers.each_text(m, assistants if m.get("role") == "assistant" else theirs)
                    for m in messages
                ],
                *(markers.each_text(part, theirs) for part in (variables, tools)),
                ending,
            ]
            given: list[Any] = [messages, variables, tools, ending]
            return text if parts == given else self.render_chat(*parts)

        # A template that cuts or joins texts can make a marker out of pieces. Guarding against
        # that also hides from it the tags that it looks for, so it is done only where needed.
        safe = min(
            map(guarded, (markers.split_markers, markers.split_beginnings)),
            key=lambda rendered: sum(map(rendered.count, found.values())),
        )
        return tokens if safe == text else self.encode(safe, most, add_special_tokens, "messages")

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        ending: Ending = "turn",
    ) -> str:
        if not self.can_chat:
            raise RequestError(
                "this model has no chat template; send a plain prompt, or serve it with "
                "--chat-template",
                "messages",
            )
        for name in self._reserved.intersection(variables or ()):
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        render: Callable[..., str] = partial(
            self._wrapper.apply_chat_template,
            list(messages),
            tokenize=False,
            add_generation_prompt=ending == "turn",
            continue_final_message=ending not in ("turn", "nothing") and ending,
        )
        with suppress(Exception):
            return render(tools=tools or None, **(variables or {}))
        try:
            return render(**{**_taken_for_granted(tools or []), **(variables or {})})
        except Exception as error:
            cause = first_line(error)[:_CAUSE_CHARACTERS]
            raise RequestError(
                f"the chat template refused the messages: {cause}", "messages"
            ) from error

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def bytes_of(self, token: int) -> bytes:
        if token in self.special:
            return self.decode([token], skip_special_tokens=False).encode()
        known = self._backend.id_to_token(token) is not None  # Else the vocabulary's padding.
        # llguidance drops the byte 0xFF, with which it marks special tokens.
        return (bytes(self.for_grammars.decode_bytes([token])) or b"\xff") if known else b""

    def spell(self, text: bytes) -> list[int]:
        """The tokens of a piece from the middle of a text. It may cut a character."""
        return list(self.for_grammars.tokenize_bytes(text))

    def as_text(self, text: str, most: int, param: str) -> str:
        """The text so guarded that `encode` makes no control token of any part of it."""
        found = self._markers.keys() & self.encode(text, most, False, param)
        return markers.split_markers([self._markers[token] for token in found])(text)

    def id_of(self, marker: str) -> int | None:
        """If it is one token, and one that the model has."""
        token: int | None = self._backend.token_to_id(marker)
        return token if token is not None and token < self._vocabulary else None

    def specials_in(self, text: str) -> frozenset[int]:
        """The special tokens that it spells."""
        return frozenset(token for token in self.special if self.added[token] in text)

    def split_at_markers(self, text: str) -> list[str | int]:
        """For a grammar: the text, with an id for each token that is reachable only by its id."""
        ids, pattern = self._beyond_text
        return [ids.get(piece, piece) for piece in pattern.split(text) if piece]

    @cached_property
    def added_words(self) -> dict[int, str]:
        """Tokens that are part of an answer's text, though a grammar's text cannot reach them."""
        hidden = self.special | self._end_tokens
        ids = self._beyond_text[0].items()
        return {i: word for word, i in ids if i not in hidden and i < self._vocabulary}

    @cached_property
    def _beyond_text(self) -> tuple[dict[str, int], re.Pattern[str]]:
        is_special = self.for_grammars.is_special_token
        ids = {word: token for token, word in self.added.items() if is_special(token)}
        longest_first = map(re.escape, sorted(ids, key=len, reverse=True))
        return ids, re.compile(f"({'|'.join(longest_first) or '(?!)'})")

    def describe(self) -> dict[str, Any]:
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        return {
            "tokenizer_class": type(self._wrapper).__name__,
            **{name: getattr(self._wrapper, name) for name in names},
        }

    @cached_property
    def for_grammars(self) -> Any:
        from llguidance import LLTokenizer

        size = max(self._vocabulary, self._backend.get_vocab_size())
        return LLTokenizer(self._backend.to_str(), size, sorted(self._end_tokens) or None)

    @property
    def chat_template(self) -> str:
        return str(self._wrapper.chat_template or "")

    @property
    def can_chat(self) -> bool:
        return bool(self._wrapper.chat_template)


def _taken_for_granted(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What some templates fail without. Hermes' loops over tools even if there are none, though
    to Llama's an empty list means that there are some. FireFunction's needs the other two."""
    functions = [tool.get("function", tool) for tool in tools]
    return {
        "tools": tools,
        "functions": json.dumps(functions, ensure_ascii=False, indent=2),
        "datetime": f"{date.today():%b %d %Y}",
    }

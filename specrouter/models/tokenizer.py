"""Text and chat messages into tokens, and tokens into text."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from specrouter.errors import RequestError, first_line


class Tokenizer:
    """Goes to the Rust tokenizer directly: transformers' wrapper is not safe across threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._wrapper = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages"}

    def encode(
        self, text: str, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{param} holds half of a surrogate pair", param) from error
        # Only the batch call releases the GIL.
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        if not self.can_chat:
            raise RequestError("this model has no chat template; send a plain prompt", "messages")
        for name in self._reserved.intersection(variables or ()):
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        try:
            text = self._wrapper.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **(variables or {})
            )
        except Exception as error:
            cause = first_line(error)
            raise RequestError(
                f"the chat template refused the messages: {cause}", "messages"
            ) from error
        return self.encode(text, add_special_tokens=False, param="messages")

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    @property
    def can_chat(self) -> bool:
        return bool(self._wrapper.chat_template)

"""One choice of an answer, piece by piece or whole, as completions and as chat spell it."""

import codecs
from typing import Any, Protocol

from specrouter.engine.request import Output, Request
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.logprobs import Logprob
from specrouter.server.message import MessageParser, message_of


class Choice(Protocol):
    def piece(self, output: Output) -> dict[str, Any]: ...

    def whole(self, output: Output) -> dict[str, Any]: ...


class TextChoice:
    def __init__(self, tokenizer: Tokenizer, request: Request, echo: str | None) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._echo = echo
        self._offset = 0  # In characters of the choice's text.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def piece(self, output: Output) -> dict[str, Any]:
        echo, self._echo = self._echo, None
        logprobs = None
        if self._request.logprobs is not None:
            logprobs = {
                "tokens": [],
                "token_logprobs": [],
                "top_logprobs": [],
                "text_offset": list[Any](),
            }
            if echo is not None:
                for token, logprob in zip(
                    self._request.prompt, [None, *output.prompt_logprobs], strict=True
                ):
                    text = self._enter(logprobs, token, logprob)
                    # The tokenizer may have added to the prompt: a BOS token, or a space.
                    found = next(
                        (t for t in (text, text[1:]) if echo.startswith(t, self._offset)), ""
                    )
                    self._offset += len(found)
                self._offset = len(echo)
            for logprob in output.logprobs:
                text = self._enter(logprobs, logprob.token, logprob)
                hidden = (
                    self._request.skip_special_tokens and logprob.token in self._tokenizer.special
                )
                self._offset += 0 if hidden else len(text)
        text = (echo or "") + output.text
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    whole = piece

    def _enter(self, arrays: dict[str, list[Any]], token: int, logprob: Logprob | None) -> str:
        """Adds a token to the arrays, and returns the characters that it completes."""
        data, top = self._tokenizer.bytes_of(token), None
        if logprob:
            entries = (*logprob.top, (token, logprob.value))
            top = {_spelt(self._tokenizer.bytes_of(other)): value for other, value in entries}
        arrays["tokens"].append(_spelt(data))
        arrays["token_logprobs"].append(logprob and logprob.value)
        arrays["top_logprobs"].append(top)
        arrays["text_offset"].append(self._offset)
        return self._decoder.decode(data)


class ChatChoice:
    def __init__(self, tokenizer: Tokenizer, request: Request, parser: MessageParser) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._parser = parser
        self._first = {"role": "assistant", "content": ""}

    def piece(self, output: Output) -> dict[str, Any]:
        delta = self._first | self._parser.feed(output.text, last=bool(output.finish_reason))
        self._first = {}
        content = [
            self._entry(logprob.token, logprob.value)
            | {"top_logprobs": [self._entry(*other) for other in logprob.top]}
            for logprob in output.logprobs
        ]
        called = self._parser.calls and output.finish_reason == "stop"
        return {
            "delta": delta or {"content": ""},
            "logprobs": None if self._request.logprobs is None else {"content": content},
            "finish_reason": "tool_calls" if called else output.finish_reason,
        }

    def whole(self, output: Output) -> dict[str, Any]:
        piece = self.piece(output)
        return {"message": message_of(piece.pop("delta")), **piece}

    def _entry(self, token: int, value: float) -> dict[str, Any]:
        data = self._tokenizer.bytes_of(token)
        return {"token": _spelt(data), "logprob": value, "bytes": list(data)}


def _spelt(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

"""One choice of an answer, piece by piece or whole, as completions and as chat spell it."""

import codecs
from typing import Any, Protocol

from specrouter.chat.events import Arguments, End, Event, Reasoning, Text, ToolUse
from specrouter.chat.parser import Parser
from specrouter.engine.request import Output, Request
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.logprobs import Logprob
from specrouter.server.apis.openai.schemas import ChatBody
from specrouter.server.apis.reporting import events_by_token, new_id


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
    def __init__(self, tokenizer: Tokenizer, body: ChatBody, parser: Parser) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._parser = parser
        self._first = {"role": "assistant", "content": ""}

    def piece(self, output: Output) -> dict[str, Any]:
        events = [
            event
            for token_events in events_by_token(self._parser, output)
            for event in token_events
        ]
        delta: dict[str, Any] = self._first | _delta(events, self._body.shows_reasoning)
        if self._body.functions and "tool_calls" in delta:  # As it was before there were tools.
            delta["function_call"] = delta["tool_calls"][0]["function"]
        self._first = {}
        content = [
            self._entry(logprob.token, logprob.value)
            | {"top_logprobs": [self._entry(*other) for other in logprob.top]}
            for logprob in output.logprobs
        ]
        reason = next((event.reason for event in events if isinstance(event, End)), None)
        called = "function_call" if self._body.functions else "tool_calls"
        return {
            "delta": delta or {"content": ""},
            "logprobs": {"content": content} if self._body.logprobs else None,
            "finish_reason": called if reason == "calls" else reason,
        }

    def whole(self, output: Output) -> dict[str, Any]:
        piece = self.piece(output)
        message = piece.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message, **piece}

    def _entry(self, token: int, value: float) -> dict[str, Any]:
        data = self._tokenizer.bytes_of(token)
        return {"token": _spelt(data), "logprob": value, "bytes": list(data)}


def _delta(events: list[Event], shows_reasoning: bool) -> dict[str, Any]:
    delta: dict[str, Any] = {}
    for event in events:
        match event:
            case Text(text):
                delta["content"] = delta.get("content", "") + text
            case Reasoning(text) if shows_reasoning:  # Clients look under one name or the other.
                delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
            case ToolUse(index, name):
                call = {"index": index, "id": new_id("call_"), "type": "function"}
                function = {"name": name, "arguments": ""}
                delta.setdefault("tool_calls", []).append(call | {"function": function})
            case Arguments(index, text):
                continued = [{"index": index, "function": {"arguments": ""}}]
                delta.setdefault("tool_calls", continued)[-1]["function"]["arguments"] += text
    return delta


def _spelt(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

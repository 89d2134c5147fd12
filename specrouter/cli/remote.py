"""Answers from a running server."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from specrouter.cli.answers import Messages, Piece
from specrouter.errors import EngineError, RequestError, SetupError, SpecRouterError, first_line

_GREETING_S = 10
_SILENCE_S = 120  # A server that is working sends a comment every 5 s.
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)


class Remote:
    def __init__(self, url: str, key: str | None, settings: Mapping[str, Any]) -> None:
        """`url` is as the server's log gives it, with or without `http://` and `/v1`."""
        whole = url.strip() if "://" in url else f"http://{url.strip()}"
        self._url = whole.rstrip("/").removesuffix("/v1")
        if not self._url.lower().startswith(("http://", "https://")):
            raise SetupError(f"--url is {url!r}; write it like http://127.0.0.1:8000")
        self._key = (key or "").strip()
        if not self._key.isprintable():
            raise SetupError("--api-key holds a line break or a control character")
        self._settings = {name: value for name, value in settings.items() if value is not None}
        with self._opened("/v1/models") as response:
            self.name = str(json.load(response)["data"][0]["id"])

    @cached_property
    def can_chat(self) -> bool:
        with suppress(SpecRouterError), self._opened("/tokenizer_info") as response:
            return bool(json.load(response)["chat_template"])
        return True  # Not every server says.

    def stream(self, prompt: str | Messages) -> Generator[Piece, None, None]:
        body = {"model": self.name, "stream": True, "return_proposers": True, **self._settings}
        if isinstance(prompt, str):  # There, the default is 16 tokens.
            path, body = "/v1/completions", {"prompt": prompt, "max_tokens": -1, **body}
        else:
            path, body = "/v1/chat/completions", {"messages": prompt, **body}
        with self._opened(path, body) as response:
            for line in response:
                if not (line.startswith(b"data:") and line.endswith(b"\n")):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                event = json.loads(line[5:])
                if "error" in event:
                    raise EngineError(first_line(Exception(event["error"]["message"])))
                if event["choices"]:
                    yield _piece(event)
        raise EngineError(f"{self._url} stopped before the answer ended; see its log")

    @contextmanager
    def _opened(self, path: str, body: object = None) -> Iterator[Any]:
        """Whatever goes wrong with the exchange becomes one line."""
        try:
            request = Request(self._url + path, json.dumps(body).encode() if body else None)
            request.add_header("content-type", "application/json")
            if self._key:  # Headers are sent as Latin-1, and the server compares UTF-8.
                sent = self._key.encode().decode("latin-1")
                request.add_unredirected_header("authorization", f"Bearer {sent}")
            with urlopen(request, timeout=_SILENCE_S if body else _GREETING_S) as response:
                yield response
        except HTTPError as error:
            with error:
                raise self._refusal(error) from error
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise EngineError(
                f"no answer from {self._url} ({getattr(cause, 'strerror', None) or cause}); "
                "check --url, and that `specrouter serve` is running"
            ) from error
        except _MISSHAPEN as error:
            raise SetupError(self._not_a_server(first_line(error))) from error

    def _refusal(self, error: HTTPError) -> SpecRouterError:
        if error.code == 401:
            fix = "did not accept the key; check" if self._key else "needs a key; give it with"
            return SetupError(f"{self._url} {fix} --api-key or SPECROUTER_API_KEY")
        with suppress(OSError, HTTPException, *_MISSHAPEN):
            said = json.load(error)["error"]
            return RequestError(first_line(Exception(said["message"])), code=said.get("code"))
        return SetupError(self._not_a_server(f"status {error.code}"))

    def _not_a_server(self, cause: str) -> str:
        return f"{self._url} does not answer as an OpenAI-compatible server ({cause}); check --url"


def _piece(event: Any) -> Piece:
    choice = event["choices"][0]
    delta = choice.get("delta", {})
    return Piece(
        choice.get("text") or delta.get("content") or "",
        delta.get("reasoning_content") or delta.get("reasoning") or "",
        [(token["model"], token["text"]) for token in choice.get("proposers", ())],
        choice.get("finish_reason"),
        (event.get("metrics") or {}).get("speculative_decoding", {}).get("chains", ()),
    )

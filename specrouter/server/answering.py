"""Carries requests to the engine's thread, and their outputs back to a client."""

import asyncio
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, cast

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specrouter.engine.request import Output, Request
from specrouter.errors import EngineError, SpecRouterError
from specrouter.intake.compiler import compile_grammar, is_light
from specrouter.library import SpecRouter
from specrouter.server.dialects import Dialect, dialect_of
from specrouter.server.errors import Overtime, describe

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 5  # Well under the 30 or 60 s after which proxies give up on a silent stream.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the stream back until its buffer is full.
]
_GRACE_S = 5  # For a stream that ran out of time to send that error.
# Their own, so that heavy grammars keep no other request from being tokenised.
_COMPILERS = ThreadPoolExecutor(2, "specrouter-grammars")


class Reply(Protocol):
    """An API's encoding of one response. `index` is a request's, among those prepared."""

    @property
    def is_complete(self) -> bool: ...

    def add(self, index: int, output: Output) -> None: ...

    def whole(self) -> dict[str, Any]: ...

    def chunks(self, index: int, output: Output) -> list[dict[str, Any]]:
        """When streaming, this is called in place of `add`."""

    def keep_alive(self) -> list[dict[str, Any]]:
        """The API's events for a silent stream, if it has any. Some clients' timers ignore the
        comment that is sent otherwise."""


class _Left(Exception):
    """The client has gone."""


class Answer(Response):
    """Prepares and generates while it responds, and stops either when the client leaves.

    Outputs queue here, bounded by `max_tokens`, so a slow reader never holds up the engine.
    """

    def __init__(
        self,
        router: SpecRouter,
        prepare: Callable[[], tuple[list[Request], Reply]],
        choices: int,
        stream: bool,
        timeout_s: float,
    ) -> None:
        super().__init__()
        self._engine = router.engine
        self._tokenizer = router.pool.tokenizer
        self._prepare = prepare
        self._choices = choices
        self._stream = stream
        self._timeout_s = timeout_s
        self._requests: list[Request] = []
        self._ended = threading.Event()
        self._loop = asyncio.get_running_loop()
        # Each choice's outputs, by its index. Before them comes only the reply, once it is ready.
        self._events: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        overtime = Overtime(f"the request passed its limit of {self._timeout_s:g} s")
        timer = self._loop.call_later(self._timeout_s, self._end, overtime)
        try:
            reply = await self._submit()
            if self._stream:
                # A reader that has stalled for good cannot be told, and is dropped.
                with suppress(TimeoutError, _Left):
                    async with asyncio.timeout_at(timer.when() + _GRACE_S):
                        await self._send_stream(reply, dialect_of(scope["path"]), send)
            else:
                await (await self._whole(reply))(scope, receive, send)
        except _Left:
            await Response(status_code=499)(scope, receive, send)
        finally:
            timer.cancel()
            watcher.cancel()
            self._end(_Left())

    def _end(self, reason: Exception) -> None:
        self._ended.set()
        self._engine.cancel(*self._requests)
        self._events.put_nowait((0, reason))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end(_Left())

    def _deliver(self, index: int, event: object) -> None:
        with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def _next(self) -> tuple[int, Any]:
        index, event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        return index, event

    async def _submit(self) -> Reply:
        # The places are taken first, so that a refusal costs no tokenising.
        with self._engine.expecting(self._choices, partial(self._deliver, 0)):
            preparing = asyncio.create_task(self._get_ready())
            try:
                _, (self._requests, reply) = await self._next()
            finally:
                preparing.cancel()
        self._engine.submit({r: partial(self._deliver, i) for i, r in enumerate(self._requests)})
        return cast(Reply, reply)

    async def _get_ready(self) -> None:
        try:
            requests, reply = await asyncio.to_thread(self._prepare)
            for grammar in {request.grammar for request in requests if request.grammar}:
                workers = None if is_light(grammar) else _COMPILERS
                work = partial(compile_grammar, grammar, self._tokenizer, self._ended)
                await self._loop.run_in_executor(workers, work)
            self._events.put_nowait((0, (requests, reply)))
        except Exception as error:
            self._events.put_nowait((0, error))

    async def _whole(self, reply: Reply) -> Response:
        while not reply.is_complete:
            reply.add(*await self._next())
        body = await asyncio.to_thread(lambda: _spelt(reply.whole()).encode())
        return Response(body, media_type="application/json")

    async def _send_stream(self, reply: Reply, dialect: Dialect, send: Send) -> None:
        def events(index: int, output: Output) -> str:
            spell = _spelt if output.prompt_logprobs else json.dumps
            try:
                return "".join(dialect.event(chunk, spell) for chunk in reply.chunks(index, output))
            except SpecRouterError:
                raise
            except Exception as error:  # The status is sent, so only an event can tell the client.
                name = self._requests[index].name
                log.exception("%s failed", name)
                raise EngineError(f"internal error; the log has {name}") from error

        async def emit(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        last_sent = self._loop.time()
        try:
            while not reply.is_complete:
                try:
                    async with asyncio.timeout_at(last_sent + KEEP_ALIVE_S):
                        index, output = await self._next()
                except TimeoutError:
                    text = "".join(map(dialect.event, reply.keep_alive())) or ": waiting\n\n"
                else:
                    work = partial(events, index, output)
                    text = await asyncio.to_thread(work) if output.prompt_logprobs else work()
                if text:  # There is none while thinking is hidden, or a call is held back.
                    await emit(text)
                    last_sent = self._loop.time()
        except SpecRouterError as error:
            await emit(dialect.failure(*describe(error)), more=False)
        else:
            await emit(dialect.end, more=False)


def _spelt(content: Any) -> str:
    """JSON, written piece by piece: `json.dumps` would hold the GIL for all of many logprobs."""
    return "".join(json.JSONEncoder(allow_nan=False).iterencode(content))

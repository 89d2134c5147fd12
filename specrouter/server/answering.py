"""Carries requests to the engine's thread, and their outputs back to a client."""

import asyncio
import json
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, Protocol, cast

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specrouter.engine.loop import Engine
from specrouter.engine.request import Output, Request
from specrouter.errors import EngineError, SpecRouterError
from specrouter.intake.compiler import compile_grammar, is_light
from specrouter.library import SpecRouter
from specrouter.server.dialects import Dialect, dialect_of
from specrouter.server.engines import OneEngine
from specrouter.server.errors import Overtime, describe

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 5  # Well under the 30 or 60 s after which proxies give up on a silent stream.

_STREAM_HEADERS = [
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
    """Loads, prepares and generates while it responds, and stops when the client leaves.

    Outputs queue here, bounded by `max_tokens`, so a slow reader never holds up the engine.
    """

    def __init__(
        self,
        hold: Callable[[], AbstractContextManager["asyncio.Future[OneEngine]"]],
        prepare: Callable[[SpecRouter], tuple[list[Request], Reply]],
        choices: int,
        stream: bool,
        timeout_s: float,
    ) -> None:
        super().__init__()
        self._hold = hold
        self._held = ExitStack()
        self._unfinished = choices
        self._engine: Engine | None = None
        self._has_begun = False  # Whether a stream's status has been sent.
        self._prepare = prepare
        self._choices = choices
        self._stream = stream
        self._timeout_s = timeout_s
        self._requests: list[Request] = []
        self._ended = threading.Event()
        self._loop = asyncio.get_running_loop()
        # Each choice's outputs, by its index. Before them come the model, and then the reply.
        self._events: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            ticket = self._held.enter_context(self._hold())
            watcher = asyncio.create_task(self._watch(receive))
            timer = self._loop.call_later(self._timeout_s, self._end, Overtime(self._timeout_s))
            try:
                if self._stream:
                    # A reader that has stalled for good cannot be told, and is dropped.
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(timer.when() + _GRACE_S):
                            await self._send_stream(ticket, dialect_of(scope["path"]), send)
                else:
                    reply = await self._submit(await self._router(ticket, self._next))
                    await (await self._whole(reply))(scope, receive, send)
            except _Left:
                if not self._has_begun:
                    await Response(status_code=499)(scope, receive, send)
            finally:
                timer.cancel()
                watcher.cancel()
                self._end(_Left())

    def _end(self, reason: Exception) -> None:
        self._ended.set()
        if self._engine:
            self._engine.cancel(*self._requests)
        self._events.put_nowait((0, reason))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end(_Left())

    def _deliver(self, index: int, event: Output | SpecRouterError) -> None:
        with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self._receive, index, event)

    def _receive(self, index: int, event: Output | SpecRouterError) -> None:
        self._events.put_nowait((index, event))
        self._unfinished -= isinstance(event, SpecRouterError) or bool(event.finish_reason)
        if not self._unfinished:  # A slow reader must not keep the model from making way.
            self._held.close()

    async def _next(self) -> tuple[int, Any]:
        index, event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        return index, event

    async def _router(
        self, ticket: "asyncio.Future[OneEngine]", wait: Callable[[], Awaitable[object]]
    ) -> SpecRouter:
        """`wait` takes the next event."""
        if not ticket.done():
            ticket.add_done_callback(lambda _: self._events.put_nowait((0, None)))
            await wait()
        return ticket.result().router

    async def _submit(self, router: SpecRouter) -> Reply:
        engine = self._engine = router.engine
        # The places are taken first, so that a refusal costs no tokenising.
        with engine.expecting(self._choices, partial(self._deliver, 0)):
            preparing = asyncio.create_task(self._get_ready(router))
            try:
                _, (self._requests, reply) = await self._next()
            finally:
                preparing.cancel()
        engine.submit({r: partial(self._deliver, i) for i, r in enumerate(self._requests)})
        return cast(Reply, reply)

    async def _get_ready(self, router: SpecRouter) -> None:
        try:
            requests, reply = await asyncio.to_thread(self._prepare, router)
            for grammar in {request.grammar for request in requests if request.grammar}:
                workers = None if is_light(grammar) else _COMPILERS
                work = partial(compile_grammar, grammar, router.pool.tokenizer, self._ended)
                await self._loop.run_in_executor(workers, work)
            self._events.put_nowait((0, (requests, reply)))
        except Exception as error:
            self._events.put_nowait((0, error))

    async def _whole(self, reply: Reply) -> Response:
        while not reply.is_complete:
            reply.add(*await self._next())
        return await json_response(reply.whole)

    async def _send_stream(
        self, ticket: "asyncio.Future[OneEngine]", dialect: Dialect, send: Send
    ) -> None:
        """The status waits for the request to be checked, unless its model is slow to load."""
        last_sent = self._loop.time()

        async def emit(text: str, more: bool = True) -> None:
            nonlocal last_sent
            if not self._has_begun:
                self._has_begun = True
                headers = [(b"content-type", dialect.media_type.encode()), *_STREAM_HEADERS]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if text or not more:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            last_sent = self._loop.time()

        async def wait(chunks: Callable[[], list[dict[str, Any]]] = list) -> tuple[int, Any]:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(last_sent + KEEP_ALIVE_S):
                        return await self._next()
                await emit("".join(map(dialect.event, chunks())) or dialect.waiting)

        try:
            reply = await self._submit(await self._router(ticket, wait))
            await emit("")
            while not reply.is_complete:
                index, output = await wait(reply.keep_alive)
                work = partial(self._spell, reply, dialect, index, output)
                # There is no text while thinking is hidden, or a call is held back.
                if text := await asyncio.to_thread(work) if output.prompt_logprobs else work():
                    await emit(text)
        except SpecRouterError as error:
            if not self._has_begun:
                raise
            await emit(dialect.failure(*describe(error)), more=False)
        else:
            await emit(dialect.end, more=False)

    def _spell(self, reply: Reply, dialect: Dialect, index: int, output: Output) -> str:
        spell = _spelt if output.prompt_logprobs else json.dumps
        try:
            return "".join(dialect.event(chunk, spell) for chunk in reply.chunks(index, output))
        except SpecRouterError:
            raise
        except Exception as error:  # The status is sent, so only an event can tell the client.
            name = self._requests[index].name
            log.exception("%s failed", name)
            raise EngineError(f"internal error; the log has {name}") from error


async def json_response(content: Callable[[], Any]) -> Response:
    """Made and written away from the server's loop, since it may be large."""
    body = await asyncio.to_thread(lambda: _spelt(content()).encode())
    return Response(body, media_type="application/json")


def _spelt(content: Any) -> str:
    """JSON, written piece by piece: `json.dumps` would hold the GIL for all of many logprobs."""
    return "".join(json.JSONEncoder(allow_nan=False).iterencode(content))

"""Carries requests to the engine's thread, and their outputs back to a client."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specrouter.engine.loop import Engine
from specrouter.engine.request import Output, Request
from specrouter.errors import EngineError
from specrouter.server.errors import AsciiJSON, Overtime, error_body, status_of
from specrouter.server.replies import Reply

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_GRACE_S = 5


class Answer(Response):
    """Generates while it responds, and stops generating when the client leaves.

    Outputs queue here, bounded by `max_tokens`, so a slow reader never holds up the engine.
    """

    def __init__(
        self, engine: Engine, requests: list[Request], reply: Reply, stream: bool, timeout_s: float
    ) -> None:
        super().__init__()
        self._engine = engine
        self._requests = requests
        self._reply = reply
        self._stream = stream
        self._timeout_s = timeout_s
        self._events: asyncio.Queue[tuple[int, Output | EngineError] | None] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._submit()
        watcher = asyncio.create_task(self._watch(receive))
        timer = asyncio.get_running_loop().call_later(self._timeout_s, self._time_out)
        try:
            if self._stream:
                # A reader that has stalled for good cannot be told, and is dropped.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout_s + _GRACE_S):
                        await self._send_stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            timer.cancel()
            watcher.cancel()
            self._engine.cancel(*self._requests)

    def _time_out(self) -> None:
        self._engine.cancel(*self._requests)
        self._events.put_nowait(
            (0, Overtime(f"the request passed its limit of {self._timeout_s:g} s"))
        )

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._engine.cancel(*self._requests)
        self._events.put_nowait(None)

    def _submit(self) -> None:
        loop = asyncio.get_running_loop()

        def deliver(index: int, output: Output | EngineError) -> None:
            with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
                loop.call_soon_threadsafe(self._events.put_nowait, (index, output))

        self._engine.submit({r: partial(deliver, i) for i, r in enumerate(self._requests)})

    async def _next(self) -> tuple[int, Output] | None:
        """None once every choice has finished, or the client has left."""
        if self._reply.is_complete or (event := await self._events.get()) is None:
            return None
        index, output = event
        if isinstance(output, EngineError):
            raise output
        return index, output

    async def _whole(self) -> Response:
        while event := await self._next():
            self._reply.add(*event)
        if not self._reply.is_complete:
            return Response(status_code=499)
        # The logprobs of a long prompt take a while to spell out.
        return await asyncio.to_thread(lambda: AsciiJSON(self._reply.whole()))

    async def _send_stream(self, send: Send) -> None:
        async def emit(data: dict[str, Any]) -> None:
            body = f"data: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            while event := await self._next():
                for chunk in self._reply.chunks(*event):
                    await emit(chunk)
        except EngineError as error:
            await emit(error_body(status_of(error), str(error)))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

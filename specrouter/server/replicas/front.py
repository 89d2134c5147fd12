"""The server in front of the replicas. It holds the operator's settings, and no model."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from specrouter.catalogue.catalogue import Catalogue
from specrouter.catalogue.entry import only_entry
from specrouter.errors import EngineError, RequestError
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.settings import save_changes, starting_settings
from specrouter.server import openapi
from specrouter.server.access import Access
from specrouter.server.apis.models import Models
from specrouter.server.app import app_over
from specrouter.server.dialects import dialect_of
from specrouter.server.engines import T
from specrouter.server.errors import error_body, error_response
from specrouter.server.replicas.balance import prefix_of, ranked
from specrouter.server.replicas.replica import Recipe

log = logging.getLogger(__name__)

_POLL_S = 1  # A guard's decision reaches every replica within about this.
_ANSWER_S = 10  # A replica that is silent for this long counts as down.
_FORWARDED = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "raw_path",
    "query_string",
    "state",
)


class Fleet:
    def __init__(self, handles: list[Any], state_file: Path | None) -> None:
        self.count = len(handles)
        self._handles = handles
        self._state_file = state_file
        self._loads = dict.fromkeys(range(self.count), 0)
        self._up = set(self._loads)
        self._relays: dict[asyncio.Task[None], EngineError | None] = {}  # And why it was stopped.
        self._lock = asyncio.Lock()
        settings = starting_settings(state_file)
        if refusal := handles[0].refusal.remote(settings).result():
            log.warning("Dropping the saved pin, which does not fit this pool: %s", refusal[0])
            settings = replace(settings, speculation="auto")
        self._revision = 0, settings

    @property
    def can_serve(self) -> bool:
        return bool(self._up)

    async def gather(self, read: Callable[[Monitor], T]) -> dict[int, T]:
        return await self._ask_all(lambda handle: handle.report.remote(read))

    async def change(self, changes: dict[str, Any]) -> str | None:
        async with self._lock:
            settings = self._revision[1].changed(**changes)
            for refusal in (await self._ask_all(lambda h: h.refusal.remote(settings))).values():
                if refusal:
                    raise RequestError(*refusal)
            unsaved = self._revise(changes)
        await self._ask_all(lambda handle: handle.sync.remote(self._revision))
        return unsaved

    async def watch(self, index: int) -> None:
        """Finds a replica that has died or come back, and spreads its guard's decision."""
        while True:
            revision = self._revision
            try:
                async with asyncio.timeout(_ANSWER_S):
                    guard_reason = await self._handles[index].sync.remote(revision)
            except Exception:
                self._lose(index)
            else:
                if index not in self._up:
                    log.info("Replica %d is back", index)
                    self._up.add(index)
                if guard_reason and revision is self._revision:
                    self._revise({"share": 0.0, "guard_reason": guard_reason})
            await asyncio.sleep(_POLL_S)

    def stop(self, reason: EngineError) -> None:
        for relay in self._relays:
            self._relays[relay] = reason
            relay.cancel()

    def close(self) -> Sequence[object]:
        """The replicas end with their cluster."""
        return ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, started = await Request(scope, receive).body(), False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        relay = asyncio.create_task(self._relay(scope, body, noting))
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        leaving.add_done_callback(lambda _: relay.cancel())
        self._relays[relay] = None
        try:
            await asyncio.wait([relay])
        finally:
            leaving.cancel()
            stopped = self._relays.pop(relay)
        error = stopped if relay.cancelled() else relay.exception()
        if error and started:
            event = dialect_of(scope["path"]).failure(500, error_body(500, str(error)))
            await send({"type": "http.response.body", "body": event.encode()})
        elif not started:
            await error_response(500 if error else 499, str(error))(scope, receive, send)

    async def _relay(self, scope: Scope, body: bytes, send: Send) -> None:
        plain = {key: scope[key] for key in _FORWARDED}
        plain["headers"] = [header for header in scope["headers"] if header[0] == b"content-type"]
        for index in ranked(prefix_of(body), {i: self._loads[i] for i in self._up}):
            messages = (
                self._handles[index].options(stream=True).http.remote(self._revision, plain, body)
            )
            self._loads[index] += 1
            taken = False
            try:
                async with asyncio.timeout(_ANSWER_S):
                    await anext(messages)
                taken = True
                async for message in messages:
                    if message["type"] == "http.response.start":
                        message["headers"] = [*message["headers"], (b"x-replica", b"%d" % index)]
                    await send(message)
                return
            except Exception as error:
                self._lose(index)
                if taken:
                    raise EngineError(f"replica {index} died; send the request again") from error
            finally:
                self._loads[index] -= 1
                messages.cancel()
        raise EngineError("no replica is up; try again shortly")

    async def _ask_all(self, ask: Callable[[Any], Any]) -> dict[int, Any]:
        answers = {}

        async def one(index: int) -> None:
            with suppress(Exception):
                async with asyncio.timeout(_ANSWER_S):
                    answers[index] = await ask(self._handles[index])

        await asyncio.gather(*map(one, self._up))
        if not answers:
            raise EngineError("no replica is up; try again shortly")
        return dict(sorted(answers.items()))

    def _revise(self, changes: dict[str, Any]) -> str | None:
        self._revision = self._revision[0] + 1, self._revision[1].changed(**changes)
        return save_changes(self._state_file, changes)

    def _lose(self, index: int) -> None:
        if index in self._up:
            log.warning("Replica %d is down", index)
            self._up.remove(index)


def create_front(
    handles: list[Any], recipe: Recipe, access: Access, state_file: Path | None
) -> tuple[FastAPI, Catalogue[Fleet]]:
    fleet, theirs = Fleet(handles, state_file), handles[0].openapi.remote().result()

    @asynccontextmanager
    async def watching(_: object) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(fleet.watch(index)) for index in range(fleet.count)]
        yield
        for task in tasks:
            task.cancel()

    catalogue = Catalogue.fixed(only_entry(recipe.pool, recipe.names), fleet)
    app = app_over(Models(catalogue, recipe.request_timeout), APIRouter(lifespan=watching), access)
    for path, operations in theirs["paths"].items():
        app.router.routes.append(
            Route(path.replace("{name}", "{name:path}"), fleet, methods=list(operations))
        )
    document = app.openapi()
    document["paths"] |= theirs["paths"]
    document["components"]["schemas"] |= theirs["components"]["schemas"]
    openapi.correct(document)
    return app, catalogue

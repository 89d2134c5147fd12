"""How a route gets the model that its request names."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from specrouter.catalogue.catalogue import Catalogue
from specrouter.catalogue.entry import Entry, find
from specrouter.engine.request import Request
from specrouter.library import SpecRouter
from specrouter.models.sources.embedders import Task
from specrouter.server.answering import Answer, Reply
from specrouter.server.apis.bodies import GenerationBody
from specrouter.server.apis.service import Order, Service
from specrouter.server.errors import Overtime

T = TypeVar("T")

_LOOK_S = 0.2  # How soon a wait for a model notices that its client has left.


class Models:
    def __init__(self, catalogue: Catalogue[Any], timeout_s: float) -> None:
        self.catalogue = catalogue
        self._timeout_s = timeout_s

    def find(self, name: str | None, task: Task | None = None) -> Entry:
        return find(self.catalogue.entries, name, task)

    def among_several(self, name: str | None) -> str | None:
        """For routes whose clients send any name to a server of one model."""
        return name if self.catalogue.entries[1:] else None

    def context_of(self, entry: Entry) -> int:
        """Until it is loaded, the model's own. Memory may then allow less."""
        loaded = self.catalogue.loaded.get(entry)
        return int(loaded.context) if loaded else entry.context

    def answer(
        self,
        body: GenerationBody,
        http: HttpRequest,
        prepare: Callable[[Any, Order], tuple[list[Request], Reply]],
        choices: int = 1,
        keep_alive_s: float | None = None,
    ) -> Response:
        """`prepare` takes the body."""
        entry = self.find(body.model, "generate")

        def prepared(router: SpecRouter) -> tuple[list[Request], Reply]:
            return Service(router).prepare(body, http, body.model or entry.name, prepare)

        hold = partial(self.catalogue.hold, entry, keep_alive_s)
        return Answer(hold, prepared, choices, body.stream, self._timeout_s)

    @asynccontextmanager
    async def using(
        self, entry: Entry, http: HttpRequest | None = None, keep_alive_s: float | None = None
    ) -> AsyncIterator[Any]:
        """The loaded model, within the time limit of a request, and unless its client leaves."""
        try:
            async with asyncio.timeout(self._timeout_s):
                with self.catalogue.hold(entry, keep_alive_s) as ticket:
                    while http and not ticket.done():
                        await asyncio.wait([ticket], timeout=_LOOK_S)
                        if await http.is_disconnected():
                            raise HTTPException(499)
                    yield await ticket
        except TimeoutError:
            raise Overtime(self._timeout_s) from None

    async def ask(self, name: str | None, work: Callable[[Service], T]) -> T:
        """For work on a pool's tokenizer, which is done away from the server's loop."""
        async with self.using(self.find(name, "generate")) as engine:
            return await asyncio.to_thread(work, Service(engine.router))

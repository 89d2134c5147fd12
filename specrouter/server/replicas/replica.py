"""One replica: a whole pool and its client routes, inside a Ray actor."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from starlette.types import Message, Scope

from specrouter.engine.options import Options
from specrouter.engine.policy import parse_speculation
from specrouter.errors import RequestError
from specrouter.library import SpecRouter
from specrouter.models.pool_file import PoolSpec
from specrouter.monitoring.logs import configure_logs
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.settings import Settings
from specrouter.server import errors
from specrouter.server.apis.models import Models
from specrouter.server.app import catalogue_of, client_routes
from specrouter.server.engines import OneEngine, T
from specrouter.server.running import favour_the_engine

# Settings with the number of their revision. They come with every call, so that a replica that
# was restarted has them before its first request.
Revision = tuple[int, Settings]


@dataclass(frozen=True)
class Recipe:
    pool: PoolSpec
    options: Options
    names: Sequence[str]
    request_timeout: float
    logs: tuple[str, bool]


def _listen_on_the_nodes_address() -> None:
    """Ray Serve would open this replica's gRPC port on every address, and has no setting for
    that. On a private cluster, the node's address is loopback."""
    import ray
    from ray.serve._private import replica as serve_replica

    add_port, host = serve_replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def _hide_the_gpus_of_others() -> None:
    """Ray leaves every GPU visible to an actor that it gave none."""
    import ray

    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class Replica:
    def __init__(self, recipe: Recipe) -> None:
        if home := os.environ.get("SPECROUTER_HOME"):  # See `cluster.private_ray`.
            os.environ["HOME"] = home
        _listen_on_the_nodes_address()
        _hide_the_gpus_of_others()
        configure_logs(*recipe.logs)
        self._router = SpecRouter(recipe.pool, **vars(recipe.options))
        self._engine = OneEngine(self._router, Settings(), save=lambda _: None)
        self._revision = -1
        self._adopting = asyncio.Lock()
        self._app = FastAPI(openapi_url=None)
        errors.install(self._app)
        models = Models(catalogue_of(self._engine, recipe.names), recipe.request_timeout)
        self._app.include_router(client_routes(models))
        favour_the_engine()

    def check_health(self) -> None:
        if self._router.engine.failure.done():
            raise self._router.engine.failure.result()

    async def sync(self, revision: Revision) -> str | None:
        """Says why, if the guard has tripped here since that revision."""
        self.check_health()
        number, settings = revision
        async with self._adopting:
            if number > self._revision:
                await self._engine.call(lambda monitor: monitor.adopt(settings))
                self._revision = number
        is_news = number == self._revision and settings.share > 0
        return self._engine.monitor.settings.guard_reason if is_news else None

    async def refusal(self, settings: Settings) -> tuple[str, str | None] | None:
        """Why this pool cannot take these settings, if it cannot."""
        try:
            parse_speculation(settings.speculation, self._router.pool)
        except RequestError as error:
            return str(error), error.param
        return None

    async def report(self, read: Callable[[Monitor], T]) -> T:
        return await self._engine.call(read)

    async def openapi(self) -> dict[str, Any]:
        return self._app.openapi()

    async def http(
        self, revision: Revision, scope: Scope, body: bytes
    ) -> AsyncIterator[Message | None]:
        """None, to say that the request is taken, and then the response's ASGI messages."""
        yield None
        await self.sync(revision)
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                yield message
        finally:
            task.cancel()

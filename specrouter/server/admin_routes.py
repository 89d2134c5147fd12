"""The operator's routes."""

import asyncio
from typing import Any

from fastapi import APIRouter

from specrouter.engine.reports import chain_report, profile_report
from specrouter.engine.router import SpecRouter
from specrouter.server.schemas import PinBody


def admin_routes(router: SpecRouter) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @routes.get("/chain")
    async def chain() -> dict[str, Any]:
        """The chain that is running, why, and the candidates."""
        return await asyncio.wrap_future(router.engine.call(chain_report))

    @routes.put("/chain")
    def pin(body: PinBody) -> dict[str, Any]:
        """Pins a chain, turns speculation off, or returns to auto."""
        router.pin(body.speculation)
        return router.chain()

    @routes.get("/profile")
    async def profile() -> dict[str, Any]:
        """Each model's latency, and each pair's acceptance and divergence."""
        return await asyncio.wrap_future(router.engine.call(profile_report))

    return routes

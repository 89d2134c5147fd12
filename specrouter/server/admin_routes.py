"""The operator's routes, over one engine or over several replicas."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import Counter

from specrouter.errors import RequestError
from specrouter.monitoring import metrics
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.rollout import compare
from specrouter.monitoring.slo import ZONES
from specrouter.server.admin_schemas import PinBody, RolloutBody, ThresholdsBody
from specrouter.server.engines import Engines, T

Replica = Annotated[int | None, Query(description="With replicas: which one. By default, any.")]


def admin_routes(engines: Engines, responses: Counter) -> APIRouter:
    routes = APIRouter()

    async def one(read: Callable[[Monitor], T], replica: int | None) -> T:
        reports = await engines.gather(read)
        if replica is not None and replica not in reports:
            raise RequestError(f"the replicas that are up are {sorted(reports)}", "replica")
        return reports[min(reports) if replica is None else replica]

    async def change(changes: dict[str, Any]) -> dict[str, Any]:
        unsaved = await engines.change(changes)
        return {"warning": unsaved} if unsaved else {}

    def given(body: RolloutBody | ThresholdsBody) -> dict[str, Any]:
        if not (changes := body.model_dump(exclude_none=True)):
            raise RequestError(f"give any of {', '.join(type(body).model_fields)}")
        return changes

    @routes.get("/admin/chain")
    async def chain(replica: Replica = None) -> dict[str, Any]:
        """The chain that is running, why, and the candidates."""
        return dict(await one(Monitor.chain, replica))

    @routes.put("/admin/chain")
    async def pin(body: PinBody) -> dict[str, Any]:
        """Pins a chain, turns speculation off, or returns to auto."""
        return await change({"speculation": body.speculation}) | await chain()

    @routes.get("/admin/profile")
    async def profile(replica: Replica = None) -> dict[str, Any]:
        """Each model's latency, and each pair's acceptance and divergence."""
        return dict(await one(Monitor.profile, replica))

    @routes.get("/admin/slo")
    async def slo() -> dict[str, Any]:
        """The zone, acceptance by context length, and drift. With replicas, the worst one's."""
        reports = await engines.gather(Monitor.slo)
        worst = max(reports.values(), key=lambda r: (ZONES.index(r["zone"]), len(r["drift"])))
        zones = {str(i): report["zone"] for i, report in reports.items()}
        return {**worst, "replicas": zones, "replicas_down": engines.count - len(reports)}

    @routes.put("/admin/slo")
    async def set_thresholds(body: ThresholdsBody) -> dict[str, Any]:
        return await change(given(body)) | await slo()

    @routes.get("/admin/rollout")
    async def rollout() -> dict[str, Any]:
        """The share of requests that speculate, and the comparison of both arms."""
        states, traces = zip(*(await engines.gather(Monitor.rollout)).values(), strict=True)
        audits = states[0]["audits"]
        for other in (state["audits"] for state in states[1:]):
            audits["checked"] += other["checked"]
            audits["differed"] += other["differed"]
            audits["differences"] += other["differences"]
        state = max(states, key=lambda state: state["guard_tripped"])  # The others soon follow it.
        arms = await asyncio.to_thread(compare, [trace for kept in traces for trace in kept])
        return {**state, "audits": audits, **arms}

    @routes.put("/admin/rollout")
    async def roll_out(body: RolloutBody) -> dict[str, Any]:
        return await change(given(body)) | await rollout()

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        families = metrics.merge(await engines.gather(Monitor.metrics), engines.count)
        return Response(
            metrics.render([*families, *responses.collect()]),
            media_type="text/plain; version=0.0.4",
        )

    return routes

"""The operator's routes, over each pool's one engine or its several replicas."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, cast

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import Counter, Metric

from specrouter.errors import EngineError, RequestError
from specrouter.monitoring import metrics
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.rollout import compare
from specrouter.monitoring.slo import ZONES
from specrouter.server.admin_schemas import PinBody, RolloutBody, ThresholdsBody
from specrouter.server.apis.models import Models
from specrouter.server.engines import Engines, T

Replica = Annotated[int | None, Query(description="With replicas: which one. By default, any.")]
Model = Annotated[str | None, Query(description="Which pool. By default, the first.")]


def admin_routes(models: Models, responses: Counter) -> APIRouter:
    routes, catalogue = APIRouter(), models.catalogue

    def engines_of(model: str | None) -> Engines:
        """A report loads nothing, or whatever polls it would push out the models in use."""
        entry = models.find(model, "generate")
        if entry not in catalogue.loaded:
            message = f"{entry.name} is not loaded; a request to it, or a PUT here, loads it"
            raise RequestError(message, "model", "model_not_loaded")
        return cast(Engines, catalogue.loaded[entry])

    async def one(read: Callable[[Monitor], T], model: str | None, replica: int | None) -> T:
        reports = await engines_of(model).gather(read)
        if replica is not None and replica not in reports:
            raise RequestError(f"the replicas that are up are {sorted(reports)}", "replica")
        return reports[min(reports) if replica is None else replica]

    async def change(
        changes: dict[str, Any], model: str | None, report: Callable[..., Any]
    ) -> dict[str, Any]:
        async with models.using(models.find(model, "generate")) as engines:
            unsaved = await engines.change(changes)
            return ({"warning": unsaved} if unsaved else {}) | dict(await report(model))

    def given(body: RolloutBody | ThresholdsBody) -> dict[str, Any]:
        if not (changes := body.model_dump(exclude_none=True)):
            raise RequestError(f"give any of {', '.join(type(body).model_fields)}")
        return changes

    @routes.get("/admin/models")
    async def listing() -> dict[str, Any]:
        """Each model's task, whether it is loaded, and its requests that run or wait."""
        return {
            "models": [
                {"name": e.name, "task": e.task}
                | {"state": catalogue.state(e), "requests": catalogue.requests(e)}
                for e in catalogue.entries
            ]
        }

    @routes.get("/admin/chain")
    async def chain(model: Model = None, replica: Replica = None) -> dict[str, Any]:
        """The chain that is running, why, and the candidates."""
        return dict(await one(Monitor.chain, model, replica))

    @routes.put("/admin/chain")
    async def pin(body: PinBody, model: Model = None) -> dict[str, Any]:
        """Pins a chain, turns speculation off, or returns to auto."""
        return await change({"speculation": body.speculation}, model, chain)

    @routes.get("/admin/profile")
    async def profile(model: Model = None, replica: Replica = None) -> dict[str, Any]:
        """Each model's latency, and each pair's acceptance and divergence."""
        return dict(await one(Monitor.profile, model, replica))

    @routes.get("/admin/slo")
    async def slo(model: Model = None) -> dict[str, Any]:
        """The zone, acceptance by context length, and drift. With replicas, the worst one's."""
        reports = await (engines := engines_of(model)).gather(Monitor.slo)
        worst = max(reports.values(), key=lambda r: (ZONES.index(r["zone"]), len(r["drift"])))
        zones = {str(i): report["zone"] for i, report in reports.items()}
        return {**worst, "replicas": zones, "replicas_down": engines.count - len(reports)}

    @routes.put("/admin/slo")
    async def set_thresholds(body: ThresholdsBody, model: Model = None) -> dict[str, Any]:
        return await change(given(body), model, slo)

    @routes.get("/admin/rollout")
    async def rollout(model: Model = None) -> dict[str, Any]:
        """The share of requests that speculate, and the comparison of both arms."""
        reports = await engines_of(model).gather(Monitor.rollout)
        states, traces = zip(*reports.values(), strict=True)
        audits = states[0]["audits"]
        for other in (state["audits"] for state in states[1:]):
            audits["checked"] += other["checked"]
            audits["differed"] += other["differed"]
            audits["differences"] += other["differences"]
        state = max(states, key=lambda state: state["guard_tripped"])  # The others soon follow it.
        arms = await asyncio.to_thread(compare, [trace for kept in traces for trace in kept])
        return {**state, "audits": audits, **arms}

    @routes.put("/admin/rollout")
    async def roll_out(body: RolloutBody, model: Model = None) -> dict[str, Any]:
        return await change(given(body), model, rollout)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        several = len(catalogue.entries) > 1
        by_model: dict[str, list[Metric]] = {}
        for entry in (entry for entry in catalogue.loaded if entry.task == "generate"):
            with suppress(*(EngineError, RequestError) * several):  # It has just been unloaded.
                reports = await (engines := engines_of(entry.name)).gather(Monitor.metrics)
                by_model[entry.name] = metrics.of_replicas(reports, engines.count)
        families = metrics.merge(by_model, "model" if several else None)
        if several:
            states = {entry.name: entry in catalogue.loaded for entry in catalogue.entries}
            families.append(metrics.residency(states))
        return Response(
            metrics.render([*families, *responses.collect()]),
            media_type="text/plain; version=0.0.4",
        )

    return routes

"""What the operator's routes need of whatever serves: one engine here, or replicas elsewhere."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from specrouter.engine.reports import chain_report, profile_report
from specrouter.engine.scheduler import Scheduler
from specrouter.library import SpecRouter
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.settings import Save, Settings


class Engines(Protocol):
    count: int

    @property
    def can_serve(self) -> bool: ...

    async def gather(self, report: str) -> dict[int, Any]:
        """The "chain", "profile", "slo", "rollout" or "metrics" of each that is up."""

    async def change(self, changes: dict[str, Any]) -> str | None:
        """Changes fields of the settings everywhere, or raises and changes nothing.

        Returns any reason why the change was not saved.
        """


class OneEngine:
    count = 1

    def __init__(self, router: SpecRouter, settings: Settings, save: Save) -> None:
        self._engine = router.engine
        self.monitor = self._engine.call(lambda s: Monitor(s, settings, save)).result()

    @property
    def can_serve(self) -> bool:
        return self._engine.is_running

    async def gather(self, report: str) -> dict[int, Any]:
        of_engine = {"chain": chain_report, "profile": profile_report}.get(report)
        return {0: await self.call(of_engine or (lambda _: getattr(self.monitor, report)()))}

    async def change(self, changes: dict[str, Any]) -> str | None:
        return await asyncio.wrap_future(
            self._engine.call(lambda _: self.monitor.change(**changes))
        )

    async def call(self, function: Callable[[Scheduler], Any]) -> Any:
        return await asyncio.wrap_future(self._engine.call(function))

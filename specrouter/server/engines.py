"""What the operator's routes need of whatever serves: one engine here, or replicas elsewhere."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from specrouter.library import SpecRouter
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.settings import Save, Settings

T = TypeVar("T")


class Engines(Protocol):
    count: int

    @property
    def can_serve(self) -> bool: ...

    async def gather(self, read: Callable[[Monitor], T]) -> dict[int, T]:
        """A report from each that is up. `read` runs on that engine's thread."""

    async def change(self, changes: dict[str, Any]) -> str | None:
        """Changes fields of the settings everywhere, or raises and changes nothing.

        Returns any reason why the change was not saved.
        """


class OneEngine:
    count = 1

    def __init__(self, router: SpecRouter, settings: Settings, save: Save) -> None:
        self._engine = router.engine
        self.monitor = self._engine.call(lambda control: Monitor(control, settings, save)).result()

    @property
    def can_serve(self) -> bool:
        return self._engine.is_running

    async def gather(self, read: Callable[[Monitor], T]) -> dict[int, T]:
        return {0: await self.call(read)}

    async def change(self, changes: dict[str, Any]) -> str | None:
        return await self.call(lambda monitor: monitor.change(**changes))

    async def call(self, function: Callable[[Monitor], T]) -> T:
        return await asyncio.wrap_future(self._engine.call(lambda _: function(self.monitor)))

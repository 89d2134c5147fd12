"""What the operator's routes need of whatever generates: one engine here, or replicas elsewhere."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from specrouter.errors import EngineError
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
    """A loaded pool, with the monitor that watches it."""

    count = 1

    def __init__(self, router: SpecRouter, settings: Settings, save: Save) -> None:
        # Building this holds the GIL. Beside another pool's streams, it waits until it is needed.
        if router.pool.time_sharing.is_free:
            _ = router.pool.tokenizer.for_grammars
        self.router = router
        self.context = router.pool.context
        placements = (model.placement for model in router.pool.models.values())
        self.gpu_bytes = int(sum(p.held_bytes for p in placements if "cpu" not in p.shares))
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

    def stop(self, reason: EngineError) -> None:
        self._engine.stop(reason)

    def close(self) -> Sequence[object]:
        """The weights go now, even if a request that has just ended still refers to the pool."""
        self.router.close()
        pool = self.router.pool
        executors = [model.executor for model in pool.models.values()]
        pool.models.clear()
        return [pool.tokenizer, *executors]

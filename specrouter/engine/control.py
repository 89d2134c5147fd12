"""All that the outside may see of a running engine, and do to it. It is for the engine's thread."""

from typing import NamedTuple

from specrouter.engine.events import Chore, Observer
from specrouter.engine.generation import Listener
from specrouter.engine.policy import Policy
from specrouter.engine.reports import ChainReport, ProfileReport, chain_report, profile_report
from specrouter.engine.request import Request
from specrouter.engine.scheduler import Scheduler


class Occupancy(NamedTuple):
    running: int
    waiting: int
    kv_usage: float  # Of the fullest pool, from 0 to 1.
    preemptions: int  # So far.


class EngineControl:
    def __init__(self, scheduler: Scheduler) -> None:
        self.pool = scheduler.pool
        self.planner = scheduler.assigner.planner
        self._scheduler = scheduler

    @property
    def policy(self) -> Policy:
        return self._scheduler.policy

    @property
    def band(self) -> float:
        """The temperature of the latest step."""
        return self._scheduler.activity.band

    def steer(self, policy: Policy) -> None:
        self._scheduler.policy = policy

    def watch(self, observer: Observer, chore: Chore) -> None:
        self._scheduler.observers.append(observer)
        self._scheduler.chores.append(chore)

    def add(self, request: Request, listener: Listener) -> None:
        """For a chore's own request, which takes no place in the clients' queue."""
        self._scheduler.add(request, listener)

    def occupancy(self) -> Occupancy:
        queue, cache = self._scheduler.queue, self._scheduler.cache
        free = [pool.available / pool.size for pool in cache.pools.values()]
        used = 1 - min(
            free + [local.unpromised / local.pages.size for local in cache.local.values()]
        )
        running = len(queue.running)
        return Occupancy(running, len(queue) - running, used, queue.preemptions)

    def chain(self) -> ChainReport:
        return chain_report(self._scheduler)

    def profile(self) -> ProfileReport:
        return profile_report(self._scheduler)

"""Runs several settings over the same requests, taking turns round by round.

A shared machine's speed drifts by tens of percent within seconds. Taking turns this finely gives
every arm the same machine. Each arm has its own scheduler and its own copy of the profile, and
they share the weights. The target's prompts are cached for all alike; no drafter's ever are, so
every arm pays for its own catch-up.
"""

import copy
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from specrouter.engine.assembly import assemble
from specrouter.engine.options import Options
from specrouter.engine.policy import parse_speculation
from specrouter.engine.request import Output, Request, Tally
from specrouter.engine.scheduler import Scheduler
from specrouter.errors import SpecRouterError
from specrouter.kv.cache import KvCache
from specrouter.kv.pages import PagePool
from specrouter.models.pool import Pool
from specrouter.profiling.calibration import starting_profile


class _NeverCached(PagePool):
    def publish(self, page: int, digest: bytes) -> None:
        pass


def without_drafters(cache: KvCache, pool: Pool) -> KvCache:
    """The same, with a prefix cache for the target alone."""
    for owner in cache.pools.keys() - {pool.target}:
        cache.pools[owner] = _NeverCached(pool.pages)
    return cache


@dataclass
class Entrant:
    scheduler: Scheduler
    speculation: Any
    seconds: list[float] = field(default_factory=list)  # For each batch, after its first round.
    tokens: list[int] = field(default_factory=list)
    metrics: Tally = field(default_factory=Tally)
    answers: dict[int, list[int]] = field(default_factory=dict)

    def start(self, batch: list[Request]) -> None:
        speculation = parse_speculation(self.speculation, self.scheduler.pool)
        self.answers = {index: [] for index in range(len(batch))}
        for index, request in enumerate(batch):
            self.scheduler.add(
                replace(request, speculation=speculation), partial(self._hear, index)
            )
        self.scheduler.run_round()
        self.seconds.append(0)
        self.tokens.append(-self.progress)

    def run_round(self) -> None:
        began = time.perf_counter()
        self.scheduler.run_round()
        self.seconds[-1] += time.perf_counter() - began

    @property
    def progress(self) -> int:
        return sum(map(len, self.answers.values()))

    @property
    def ms_per_token(self) -> float:
        return 1000 * sum(self.seconds) / sum(self.tokens)

    def _hear(self, index: int, output: Output | SpecRouterError) -> None:
        if isinstance(output, SpecRouterError):
            raise output
        self.answers[index] += output.token_ids
        self.metrics += output.metrics or Tally()


class Race:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.profile = starting_profile(pool, Options().stored("profiles", pool.spec.name))
        self._cache = without_drafters(KvCache.of(pool), pool)

    def arm(self, speculation: Any = "auto", **options: Any) -> Entrant:
        profile = copy.deepcopy(self.profile)
        return Entrant(assemble(self.pool, self._cache, profile, Options(**options)), speculation)

    def run(self, arms: list[Entrant], batch: list[Request]) -> None:
        """Every arm answers the batch. Their answers must be identical."""
        warmer = self.arm("off")
        warmer.start([replace(request, max_tokens=1) for request in batch])
        while warmer.scheduler.queue:
            warmer.run_round()
        for arm in arms:
            arm.start(batch)
        while running := [arm for arm in arms if arm.scheduler.queue]:
            min(running, key=lambda arm: arm.progress).run_round()
        for arm in arms:
            arm.tokens[-1] += arm.progress
            if arm.answers != arms[0].answers:
                raise SystemExit(f"The output under {arm.speculation} differs.")
            if arm.scheduler.queue.preemptions:
                raise SystemExit("The arms ran out of KV pages together.")

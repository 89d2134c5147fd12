"""A full profile of a pool: every model is compared on the target's answers to some prompts."""

from collections.abc import Callable
from dataclasses import replace

from specrouter.errors import EngineError
from specrouter.kv.cache import KvCache
from specrouter.models.pool import Pool
from specrouter.profiling.calibration import measure_latencies
from specrouter.profiling.probe import compare
from specrouter.profiling.specimen import Specimen
from specrouter.routing.profile import Profile
from specrouter.speculation import driver

# Unlike a server's start, a survey has the time to outlast a busy neighbour.
_SWEEPS, _ENOUGH_S = 5, 30


def survey(
    pool: Pool, answer: Callable[[KvCache, Profile], list[Specimen]], tick: Callable[[], None]
) -> Profile:
    """`answer` runs the target on the prompts. `tick` is called as each answer is compared."""
    profile = Profile(measure_latencies(pool, _SWEEPS, _ENOUGH_S))
    cache = KvCache.of(pool)
    # The answers are made in one batch, whose timings say little about a single request's.
    scratch = Profile({name: replace(latency) for name, latency in profile.latencies.items()})
    for specimen in answer(cache, scratch):
        transcript = specimen.transcript(cache, specimen.prompt_length)
        job = driver.Job(compare(pool, profile, transcript, specimen, 1))
        driver.run([job], pool.models, lambda *_: None)
        transcript.release()
        if job.error:
            raise EngineError(f"profiling failed: {job.error}") from job.error
        tick()
    return profile

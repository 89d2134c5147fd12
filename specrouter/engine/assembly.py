"""Builds a scheduler's parts, and connects them."""

from specrouter.engine.assigner import Assigner
from specrouter.engine.failures import Failures
from specrouter.engine.options import Options
from specrouter.engine.queue import Queue
from specrouter.engine.scheduler import Scheduler
from specrouter.kv.cache import KvCache
from specrouter.models.pool import Pool
from specrouter.profiling.meter import Meter
from specrouter.profiling.probe import Prober
from specrouter.routing.planner import Planner
from specrouter.routing.profile import Profile
from specrouter.sampling.dispatch import check_sampling
from specrouter.speculation.drafters.archive import Archive
from specrouter.speculation.drafters.roster import STANDING


def assemble(pool: Pool, cache: KvCache, profile: Profile, options: Options) -> Scheduler:
    check_sampling(pool)
    # The classical rule is exact only if a length does not depend on the tokens drawn.
    blind = pool.spec.rule == "classical" and options.length_policy == "confidence"
    policy = "fixed" if blind else options.length_policy
    planner = Planner(profile, policy, options.batch_cap, options.branches, STANDING, pool.heads)
    meter, failures = Meter(profile), Failures(pool, cache)
    prober = Prober(pool, cache, profile, meter.timed)
    assigner = Assigner(pool, planner, failures, prober.abandon)
    queue = Queue(pool.target, cache, options.max_running)
    archive = Archive() if options.archive else None
    return Scheduler(
        pool, cache, profile, options, queue, assigner, meter, prober, failures, archive, [prober]
    )

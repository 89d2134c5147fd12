"""Answers a batch of requests on the caller's own thread."""

from collections.abc import Callable

from specrouter.engine.assembly import assemble
from specrouter.engine.options import Options
from specrouter.engine.request import Output, Request
from specrouter.errors import SpecRouterError
from specrouter.kv.cache import KvCache
from specrouter.models.pool import Pool
from specrouter.profiling.specimen import Specimen
from specrouter.routing.profile import Profile


def answer_all(
    pool: Pool,
    options: Options,
    requests: list[Request],
    tick: Callable[[], None],
    cache: KvCache,
    profile: Profile,
) -> list[Specimen]:
    """Calls `tick` as each answer ends."""

    def listen(output: Output | SpecRouterError) -> None:
        if isinstance(output, SpecRouterError):
            raise output
        if output.finish_reason:
            tick()

    scheduler = assemble(pool, cache, profile, options)
    for request in requests:
        scheduler.add(request, listen)
    generations = list(scheduler.queue)
    while scheduler.queue:
        scheduler.run_round()
    return [generation.specimen() for generation in generations]

"""A full profile of a pool: every model is compared on the target's answers to some prompts."""

from collections.abc import Callable
from dataclasses import replace

from specrouter.engine.calibration import measure_latencies
from specrouter.engine.checks import Prompt, build_request
from specrouter.engine.options import Options
from specrouter.engine.probe import compare
from specrouter.engine.prompts import Sample
from specrouter.engine.request import Output, Request
from specrouter.engine.scheduler import Scheduler
from specrouter.errors import EngineError, RequestError, SetupError, SpecRouterError
from specrouter.kv.transcript import KvCache, Transcript
from specrouter.models.pool import Pool
from specrouter.routing.profile import Profile
from specrouter.speculation import driver


def requests_for(
    pool: Pool, samples: list[Sample], temperatures: list[float], max_tokens: int
) -> list[Request]:
    """One for each temperature and each sample that fits the context."""
    requests = []
    for seed, sample in enumerate(samples):
        prompt: Prompt = (
            sample.messages if pool.tokenizer.can_chat else sample.messages[-1]["content"]
        )
        for temperature in temperatures:
            try:
                request = build_request(
                    pool, prompt, temperature=temperature, seed=seed, speculation="off"
                )
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
            else:
                requests.append(replace(request, max_tokens=min(request.max_tokens, max_tokens)))
    if not requests:
        raise SetupError(f"no prompt fits the context of {pool.context} tokens; use shorter ones")
    return requests


def survey(
    pool: Pool, options: Options, requests: list[Request], tick: Callable[[], None]
) -> Profile:
    """Calls `tick` twice for each request: when it is answered, and when it is compared."""
    profile = Profile(measure_latencies(pool, sweeps=5, enough_s=30))
    cache = KvCache(pool.kv_owners, pool.pages)
    # The answers are made in one batch, whose timings say little about a single request's.
    scheduler = Scheduler(
        pool, cache, Profile({n: replace(t) for n, t in profile.latencies.items()}), options
    )
    answers: dict[Request, list[int]] = {request: [] for request in requests}

    def listener(request: Request) -> Callable[[Output | SpecRouterError], None]:
        def listen(output: Output | SpecRouterError) -> None:
            if isinstance(output, SpecRouterError):
                raise output
            answers[request] += output.token_ids
            if output.finish_reason:
                tick()

        return listen

    for request in requests:
        scheduler.add(request, listener(request))
    while scheduler.queue:
        scheduler.run_round()

    for request, answer in answers.items():
        transcript = Transcript(cache, request.prompt)
        transcript.adopt_prefix()
        transcript.reserve(pool.models, len(request.prompt) + len(answer))
        job = driver.Job(compare(pool, profile, transcript, request, answer, 1))
        driver.run([job], pool.models, lambda *_: None)
        transcript.release()
        if job.error:
            raise EngineError(f"profiling failed: {job.error}") from job.error
        tick()
    return profile

"""One round of the engine: schedule, run, commit."""

from dataclasses import dataclass, field

from specrouter.engine.activity import Activity
from specrouter.engine.assigner import Assigner, Assignment
from specrouter.engine.events import Chore, Observer, Stepped
from specrouter.engine.failures import Failures
from specrouter.engine.generation import Generation, Listener
from specrouter.engine.options import Options
from specrouter.engine.policy import Policy
from specrouter.engine.queue import Queue
from specrouter.engine.request import Output, Request
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.pool import Pool
from specrouter.profiling.meter import Meter
from specrouter.profiling.probe import Prober
from specrouter.routing.cost import Load
from specrouter.routing.profile import Profile
from specrouter.speculation import driver
from specrouter.speculation.drafters.archive import Archive
from specrouter.speculation.driver import Job
from specrouter.speculation.step import Step


@dataclass(eq=False)
class Scheduler:
    """`assembly.assemble` builds one."""

    pool: Pool
    cache: KvCache
    profile: Profile
    options: Options
    queue: Queue
    assigner: Assigner
    meter: Meter
    prober: Prober
    failures: Failures
    archive: Archive | None
    chores: list[Chore]
    observers: list[Observer] = field(default_factory=list)
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        self.activity = Activity(self.profile)

    def add(self, request: Request, listener: Listener) -> None:
        self.cancel({g.request for g in self.queue if g.request.background})
        scope = request.scope if self.options.prefix_cache else request.family
        # A cached page has no logits to score, and an audit must not take the answer's own pages.
        if request.prompt_logprobs is not None or request.background:
            scope = None
        transcript = Transcript(self.cache, request.prompt, scope)
        generation = Generation(request, listener, transcript, self.pool, self.archive)
        if request.max_tokens or generation.unscored:
            self.queue.add(generation)
        else:
            with self.failures.contained(generation):
                generation.finish(Output("", [], "length"))
            self._sweep(generation)

    def cancel(self, requests: set[Request]) -> None:
        for generation in self.queue:
            if generation.request in requests:
                generation.end("cancelled")
        self._sweep()

    def close(self) -> None:
        """The last call. What the requests hold joins the prefix cache, and any disk cache."""
        self.prober.abandon()
        for generation in self.queue:
            generation.transcript.release()
        self.cache.close()
        self.observers.clear()  # They refer to this, and a cycle would keep the models in memory.
        self.chores.clear()

    def run_round(self) -> bool:
        """Runs the target once, and says whether any request came nearer to its end."""
        began = self.profile.observed_ms
        self.meter.reset()
        works, load = self.assigner.assign(self.queue, self.policy)
        jobs = [Job(work.run()) for work in works]
        driver.run(jobs, self.pool.models, self.meter.timed)
        spent = self.profile.observed_ms - began
        for work, job in zip(works, jobs, strict=True):
            with self.failures.contained(work.generation):
                self._conclude(work, job, load)
        self.failures.end_round()
        self._sweep()
        self.prober.earn(spent)
        if self.queue and self.prober.is_due(idle=False):
            self.prober.advance(idle=False)
        return any(
            not job.error or w.generation.finished for w, job in zip(works, jobs, strict=True)
        )

    def _conclude(self, work: Assignment, job: Job, load: Load) -> None:
        generation = work.generation
        generation.unreported_ms += self.meter.ms[generation.transcript]
        if job.error:
            self.failures.recover(generation, job.call, job.error)
        elif work.step:
            self._commit(generation, work.step, load)
        else:
            generation.transcript.commit()
            if not (generation.remaining or generation.unscored):
                generation.finish(Output("", [], "length"))

    def _commit(self, generation: Generation, step: Step, load: Load) -> None:
        wish = self.policy.decide(generation.request, self.pool.target)
        first = not generation.produced
        self.failures.forgive(step.chain)
        if not (first or generation.request.background):
            self.activity.record(step, generation.band, load, self.meter, wish.chain is None)
        generation.learn(step, self.profile)
        tokens = generation.commit(step)
        if generation.request.background:
            return
        # An answer with speculation off is a baseline: kept, it would flatter the other arm.
        scope = generation.transcript.text.scope
        if self.archive and generation.finished and scope is not None and not wish.is_off:
            self.archive.add(scope, generation.transcript.tokens, len(generation.request.prompt))
        if wish.chain is None and self.options.probe and not generation.request.grammar:
            self.prober.notice(generation.specimen())
        ms, generation.unreported_ms = generation.unreported_ms, 0
        event = Stepped(
            generation, step, tokens, first, not wish.is_off, load, ms, self.meter.speculation_ms
        )
        for observer in self.observers:
            observer.stepped(event)

    def _sweep(self, *others: Generation) -> None:
        for generation in (*self.queue.sweep(), *others):
            for observer in () if generation.request.background else self.observers:
                observer.ended(generation)

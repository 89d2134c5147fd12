"""One round of the engine: schedule, run, commit."""

from dataclasses import dataclass
from statistics import fmean

from specrouter.engine.activity import Activity
from specrouter.engine.budget import Budget
from specrouter.engine.events import Chore, Observer, Stepped
from specrouter.engine.failures import Failures
from specrouter.engine.generation import Generation, Listener
from specrouter.engine.options import Options
from specrouter.engine.policy import Policy
from specrouter.engine.queue import Queue
from specrouter.engine.request import Output, Request, Speculation
from specrouter.kv.transcript import KvCache, Transcript
from specrouter.models.pool import Pool
from specrouter.profiling.meter import Meter
from specrouter.profiling.probe import Prober
from specrouter.routing.cost import CATCH_UP_REACH, MAX_LENGTH, Load
from specrouter.routing.latency import ROWS
from specrouter.routing.planner import Plan, Planner, Situation
from specrouter.routing.profile import Profile
from specrouter.speculation import driver
from specrouter.speculation.drafters.roster import STANDING
from specrouter.speculation.driver import Call, Job, Work
from specrouter.speculation.step import Step

_USUAL_LAG = 2 * MAX_LENGTH  # A lag up to this rides along with a drafter's call, unbudgeted.
_MEASURE_EVERY = 8  # Rounds between measurements of divergence.


@dataclass
class _Work:
    """What one request does in a round."""

    generation: Generation
    before: Work[None]  # The prompt's rows, or the drafters' catch-up.
    step: Step | None

    def run(self) -> Work[None]:
        yield from self.before
        if self.step:
            yield from self.step.run()


class Scheduler:
    def __init__(self, pool: Pool, cache: KvCache, profile: Profile, options: Options) -> None:
        self.pool = pool
        self.cache = cache
        self.profile = profile
        self.options = options
        # The classical rule is exact only if a length does not depend on the tokens drawn.
        blind = pool.spec.rule == "classical" and options.length_policy == "confidence"
        policy = "fixed" if blind else options.length_policy
        self.planner = Planner(profile, policy, options.batch_cap, options.branches, STANDING)
        self.queue = Queue(pool.target, cache, options.max_running)
        self.policy = Policy()
        self.activity = Activity()
        self._meter = Meter(profile)
        self.prober = Prober(pool, self.cache, profile, self._meter.timed)
        self.chores: list[Chore] = [self.prober]
        self.observers: list[Observer] = []
        self._failures = Failures(pool, cache)
        self._rounds = 0

    def add(self, request: Request, listener: Listener) -> None:
        self.cancel({g.request for g in self.queue if g.request.background})
        scope = request.scope if self.options.prefix_cache else request.family
        # A cached page has no logits to score, and an audit must not take the answer's own pages.
        if request.prompt_logprobs is not None or request.background:
            scope = None
        transcript = Transcript(self.cache, request.prompt, scope)
        generation = Generation(request, listener, transcript, self.pool)
        if request.max_tokens or generation.unscored:
            self.queue.add(generation)
        else:
            generation.finish(Output("", [], "length"))
            self._sweep(generation)

    def cancel(self, requests: set[Request]) -> None:
        for generation in self.queue:
            if generation.request in requests:
                generation.end("cancelled")
        self._sweep()

    def run_round(self) -> bool:
        """Runs the target once, and says whether any request came nearer to its end."""
        began = self.profile.observed_ms
        self._rounds += 1
        self._meter.reset()
        works, load = self._schedule()
        jobs = [Job(work.run()) for work in works]
        driver.run(jobs, self.pool.models, self._meter.timed)
        spent = self.profile.observed_ms - began
        for work, job in zip(works, jobs, strict=True):
            generation = work.generation
            generation.unreported_ms += self._meter.ms[generation.transcript]
            if job.error:
                self._failures.recover(generation, job.call, job.error)
            elif work.step:
                self._commit(generation, work.step, load, spent)
            else:
                generation.transcript.commit()
                if not (generation.remaining or generation.unscored):
                    generation.finish(Output("", [], "length"))
        self._failures.end_round(self._rounds)
        self._sweep()
        self.prober.earn(spent)
        if self.queue and self.prober.is_due(idle=False):
            self.prober.advance(idle=False)
        return any(
            not job.error or w.generation.finished for w, job in zip(works, jobs, strict=True)
        )

    def _schedule(self) -> tuple[list[_Work], Load]:
        """Prompts take the round's budget first, and then drafters that are far behind."""
        budget = Budget(self.profile, list(self.queue))
        rows = {g: n for g, n in self.queue.grant(budget, self.prober.abandon).items() if n}
        decoding = [g for g in rows if g.produced and g.transcript.lag(self.pool.target) == 1]
        context = fmean(len(g.transcript.tokens) for g in decoding) if decoding else 0
        load = Load(max(1, len(decoding)), context, sum(rows.values()) - len(decoding))
        situations = [self._situation(generation) for generation in decoding]
        plans = dict(zip(decoding, self.planner.plan(situations, load), strict=True))
        works = [
            self._decode(g, plans[g], budget) if g in plans else self._prefill(g, count)
            for g, count in rows.items()
        ]
        return works, load

    def _prefill(self, generation: Generation, rows: int) -> _Work:
        """The first token comes from the target alone, so it never waits for a drafter."""
        target, transcript = self.pool.target, generation.transcript
        generation.prefilled += rows
        if rows == transcript.lag(target):
            return _Work(generation, driver.passes([]), self._step(generation, Plan((target,))))
        end = transcript.computed[target] + rows
        if generation.unscored:
            return _Work(generation, generation.score(target, end), None)
        return _Work(generation, driver.passes([Call(transcript, target, end)]), None)

    def _decode(self, generation: Generation, plan: Plan, budget: Budget) -> _Work:
        """While a drafter is too far behind to catch up in this round, the target goes on alone."""
        transcript, calls = generation.transcript, []
        plan = self._fitted(plan, transcript)
        if plan.lengths and plan.lengths[-1]:
            for model in plan.chain[:-1]:
                if model in self.pool.models and transcript.lag(model) > _USUAL_LAG:
                    if rows := min(budget.catch_up(model, transcript), transcript.lag(model) - 1):
                        calls += self._chunks(transcript, model, rows)
                    if transcript.lag(model) - rows > _USUAL_LAG:
                        plan = Plan(plan.chain[-1:])
                        break
        return _Work(generation, driver.passes(calls), self._step(generation, plan))

    @staticmethod
    def _chunks(transcript: Transcript, model: str, rows: int) -> list[Call]:
        start = transcript.computed[model]
        ends = [*range(start + ROWS[-1], start + rows, ROWS[-1]), start + rows]
        return [Call(transcript, model, end, reach=CATCH_UP_REACH) for end in ends]

    def _situation(self, generation: Generation) -> Situation:
        transcript = generation.transcript
        needed = len(transcript.tokens) + min(MAX_LENGTH, generation.remaining - 1)
        lags = {
            name: lag
            for name, drafter in generation.drafters.items()
            if (lag := drafter.lag(needed)) is not None
            and not (name in generation.failed_drafters or self._failures.is_banned(name))
        }
        unusable = self.pool.models.keys() - {*lags, self.pool.target}
        wish = self.policy.decide(generation.request, self.pool.target, unusable)
        if (constraint := generation.chooser.sampler.constraint) and not constraint.takes_drafts:
            wish = Speculation((self.pool.target,))
        offers = {}
        if wish.chain is None or wish.chain[0] not in self.pool.models:
            offers = {name: each.offer(MAX_LENGTH) for name, each in generation.drafters.items()}
        return Situation(
            band=generation.band,
            history=generation.history,
            produced=generation.produced,
            remaining=generation.remaining,
            lags=lags,
            offers={name: [p.confidence for p in offer] for name, offer in offers.items() if offer},
            chain=wish.chain,
            lengths=wish.lengths,
        )

    def _step(self, g: Generation, plan: Plan) -> Step:
        measure = self.planner.policy == "dsde" or self._rounds % _MEASURE_EVERY == 2
        return Step(
            g.transcript, g.chooser, g.drafters, plan.chain, plan.lengths, plan.pace, measure
        )

    def _fitted(self, plan: Plan, transcript: Transcript) -> Plan:
        """Speculation takes only pages that no request needs, and shrinks to fit them."""
        models, length = self.pool.models.keys() & plan.chain, len(transcript.tokens)
        if not (plan.lengths and plan.lengths[-1]):
            return plan
        if transcript.room(models) < length + plan.lengths[-1]:
            self.prober.abandon()
        if (room := transcript.room(models) - length) < 1:
            return Plan(plan.chain[-1:])
        plan = plan.at_most(room)
        transcript.reserve(models, length + plan.lengths[-1])
        return plan

    def _commit(self, generation: Generation, step: Step, load: Load, round_ms: float) -> None:
        wish = self.policy.decide(generation.request, self.pool.target)
        first = not generation.produced
        self._failures.forgive(step.chain)
        generation.learn(step, self.profile)
        tokens = generation.commit(step)
        if generation.request.background:
            return
        if not first:
            self.activity.record(step, generation.band, load, round_ms, wish.chain is None)
        if wish.chain is None and self.options.probe and not generation.request.grammar:
            self.prober.notice(generation.specimen())
        ms, generation.unreported_ms = generation.unreported_ms, 0
        event = Stepped(
            generation, step, tokens, first, not wish.is_off, load, ms, self._meter.speculation_ms
        )
        for observer in self.observers:
            observer.stepped(event)

    def _sweep(self, *others: Generation) -> None:
        for generation in (*self.queue.sweep(), *others):
            for observer in () if generation.request.background else self.observers:
                observer.ended(generation)

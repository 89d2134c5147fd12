"""One round of the engine: schedule, run, commit."""

from dataclasses import dataclass
from statistics import fmean

from specrouter.engine.activity import Activity
from specrouter.engine.budget import Budget
from specrouter.engine.events import Chore, Observer, Stepped
from specrouter.engine.failures import Failures
from specrouter.engine.generation import Generation, Listener
from specrouter.engine.meter import Meter
from specrouter.engine.options import Options
from specrouter.engine.pins import Policy
from specrouter.engine.probe import Prober
from specrouter.engine.queue import Queue
from specrouter.engine.request import Output, Request
from specrouter.engine.text import TextStream
from specrouter.kv.sequence import KvCache, Sequence
from specrouter.models.pool import Pool
from specrouter.routing.cost import CATCH_UP_REACH, MAX_LENGTH, Load
from specrouter.routing.latency import ROWS
from specrouter.routing.planner import Plan, Planner, Situation
from specrouter.routing.profile import Profile
from specrouter.speculation import driver
from specrouter.speculation.driver import Call, Job, Work
from specrouter.speculation.step import Step

_USUAL_LAG = 2 * MAX_LENGTH  # A lag up to this rides along with a drafter's call, unbudgeted.
_MEASURE_EVERY = 8  # Rounds between measurements of divergence.


@dataclass
class _Work:
    """What one request does in a round."""

    generation: Generation
    catch_up: list[Call]
    step: Step | None

    def run(self) -> Work[None]:
        for call in self.catch_up:
            logits = yield call
            if call.wanted:
                yield from self.generation.score(logits)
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
        self.planner = Planner(profile, policy, options.batch_cap, options.branches)
        self.queue = Queue(pool.target, options.max_running)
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
        sequence = Sequence(self.cache, request.prompt, scope)
        text = TextStream(self.pool.tokenizer, request)
        generation = Generation(request, listener, sequence, text, self.pool.spec.rule)
        if request.max_tokens or generation.unscored:
            self.queue.waiting.append(generation)
        else:
            generation.finish(Output("", [], "length"))
            self._sweep(generation)

    def cancel(self, requests: set[Request]) -> None:
        for generation in self.queue:
            if generation.request in requests:
                generation.end("cancelled")
        self._sweep()

    def run_round(self) -> None:
        """Advances every running request. The target runs once."""
        began = self.profile.observed_ms
        self._rounds += 1
        self._meter.reset()
        if not self.queue.admit():
            self.prober.abandon()
            self.queue.admit()
        works, load = self._schedule()
        jobs = [Job(work.run()) for work in works]
        driver.run(jobs, self.pool.models, self._meter.timed)
        spent = self.profile.observed_ms - began
        for work, job in zip(works, jobs, strict=True):
            generation = work.generation
            generation.unreported_ms += self._meter.ms[generation.sequence]
            if job.error:
                self._failures.recover(generation, job.call, job.error)
            elif work.step:
                self._commit(generation, work.step, load, spent)
            else:
                generation.sequence.commit()
                if not (generation.remaining or generation.unscored):
                    generation.finish(Output("", [], "length"))
        self._failures.end_round(self._rounds)
        self._sweep()
        self.prober.earn(spent)
        if self.queue and self.prober.is_due(idle=False):
            self.prober.advance(idle=False)

    def _schedule(self) -> tuple[list[_Work], Load]:
        """Prompts take the round's budget first, and then drafters that are far behind."""
        target, running = self.pool.target, list(self.queue.running)
        for generation in running:
            generation.sequence.adopt_prefix()
        decoding = [g for g in running if g.produced and g.sequence.lag(target) == 1]
        budget = Budget(self.profile, shared=bool(decoding) and len(running) > 1)
        chunks = {
            g: budget.afford(target, g.sequence, g.unscored > 0)
            for g in running
            if g not in decoding
        }
        context = fmean(len(g.sequence.tokens) for g in decoding) if decoding else 0
        load = Load(max(1, len(decoding)), context, sum(chunks.values()))
        situations = [self._situation(generation) for generation in decoding]
        plans = dict(zip(decoding, self.planner.plan(situations, load), strict=True))

        works = []
        for generation in running:
            if generation in chunks:
                work = self._prefill(generation, chunks[generation])
            else:
                work = self._decode(generation, plans[generation], budget)
            if work and self._reserve(work):
                works.append(work)
        return works, load

    def _prefill(self, generation: Generation, rows: int) -> _Work | None:
        """The first token comes from the target alone, so it never waits for a drafter."""
        target, sequence = self.pool.target, generation.sequence
        generation.prefilled += rows
        if rows == sequence.lag(target):
            return _Work(generation, [], self._step(generation, Plan((target,))))
        end = sequence.computed[target] + rows
        to_score = max(0, generation.unscored - (len(sequence.tokens) - 1 - end))
        return _Work(generation, [Call(sequence, target, end, to_score)], None) if rows else None

    def _decode(self, generation: Generation, plan: Plan, budget: Budget) -> _Work:
        """While a drafter is too far behind to catch up in this round, the target goes on alone."""
        sequence, calls = generation.sequence, []
        if plan.lengths and plan.lengths[-1]:
            for model in plan.chain[:-1]:
                if model in self.pool.models and sequence.lag(model) > _USUAL_LAG:
                    if rows := min(budget.afford(model, sequence), sequence.lag(model) - 1):
                        calls += self._chunks(sequence, model, rows)
                    if sequence.lag(model) - rows > _USUAL_LAG:
                        plan = Plan(plan.chain[-1:])
                        break
        return _Work(generation, calls, self._step(generation, plan))

    @staticmethod
    def _chunks(sequence: Sequence, model: str, rows: int) -> list[Call]:
        start = sequence.computed[model]
        ends = [*range(start + ROWS[-1], start + rows, ROWS[-1]), start + rows]
        return [Call(sequence, model, end, reach=CATCH_UP_REACH) for end in ends]

    def _situation(self, generation: Generation) -> Situation:
        sequence = generation.sequence
        needed = len(sequence.tokens) + min(MAX_LENGTH, generation.remaining - 1)
        drafters = list(self.pool.models)[:-1]
        unusable = generation.failed_drafters | {
            name
            for name in drafters
            if self.pool.models[name].context < needed or self._failures.is_banned(name)
        }
        wish = self.policy.decide(generation.request, self.pool.target, unusable)
        if wish.chain is None or (len(wish.chain) > 1 and wish.chain[0] in generation.lookups):
            generation.look_up(MAX_LENGTH)
        return Situation(
            band=generation.band,
            history=generation.history,
            produced=generation.produced,
            remaining=generation.remaining,
            lags={name: sequence.lag(name) for name in drafters if name not in unusable},
            offers={n: [p.confidence for p in offer] for n, offer in generation.offers.items()},
            chain=wish.chain,
            lengths=wish.lengths,
        )

    def _step(self, g: Generation, plan: Plan) -> Step:
        measure = self.planner.policy == "dsde" or self._rounds % _MEASURE_EVERY == 2
        return Step(g.sequence, g.chooser, g.lookups, plan.chain, plan.lengths, plan.pace, measure)

    def _reserve(self, work: _Work) -> bool:
        """Takes the pages for the round's worst case."""
        chain, lengths = (work.step.chain, work.step.lengths) if work.step else ((), ())
        models = {*chain, *(call.model for call in work.catch_up)} & self.pool.models.keys()
        length = len(work.generation.sequence.tokens) + (lengths[-1] if lengths else 0)
        if not work.generation.sequence.reserve(models, length):
            self.prober.abandon()
        return self.queue.reserve(work.generation, models, length)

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
        if wish.chain is None and self.options.probe:
            self.prober.notice(generation)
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

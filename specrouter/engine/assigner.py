"""Turns a round's grants and plans into the work that each request does."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from specrouter.engine.budget import Budget
from specrouter.engine.failures import Failures
from specrouter.engine.generation import Generation
from specrouter.engine.policy import Policy
from specrouter.engine.queue import Queue
from specrouter.kv.transcript import Transcript
from specrouter.models.pool import Pool
from specrouter.names import TextView
from specrouter.routing.cost import CATCH_UP_REACH, MAX_LENGTH, Load
from specrouter.routing.excerpts import Excerpts
from specrouter.routing.latency import ROWS
from specrouter.routing.planner import Plan, Planner, Situation
from specrouter.speculation import driver
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.passes import Passes
from specrouter.speculation.step import Step

_UNBUDGETED_LAG = 2 * MAX_LENGTH  # A lag up to this rides along with a drafter's call.
_MEASURE_EVERY = 8  # Rounds between measurements of divergence, which takes two softmaxes a row.


@dataclass
class Assignment:
    """What one request does in a round."""

    generation: Generation
    before: Work[None]  # The prompt's rows, or the drafters' catch-up.
    step: Step | None

    def run(self) -> Work[None]:
        yield from self.before
        if self.step:
            yield from self.step.run()


class Assigner:
    def __init__(
        self,
        pool: Pool,
        planner: Planner,
        failures: Failures,
        make_room: Callable[[], None],
    ) -> None:
        """`make_room` frees the pages that anything but a request holds."""
        self.planner = planner
        self._pool = pool
        self._failures = failures
        self._make_room = make_room
        self._rounds = 0
        self._excerptable = pool.excerptable

    def assign(self, queue: Queue, policy: Policy) -> tuple[list[Assignment], Load]:
        """Prompts take the round's budget first, and then drafters that are far behind."""
        self._rounds += 1
        budget = Budget(self.planner.profile, list(queue), self._pool.time_sharing.is_contended)
        rows = {g: n for g, n in queue.grant(budget, self._make_room).items() if n}
        decoding = [g for g in rows if g.produced and g.transcript.lag(self._pool.target) == 1]
        context = fmean(len(g.transcript.tokens) for g in decoding) if decoding else 0
        load = Load(max(1, len(decoding)), context, sum(rows.values()) - len(decoding))
        excerpts = Excerpts(self.planner.profile, load._replace(other_rows=0))
        situations = []
        for generation in decoding:
            with self._failures.contained(generation):
                situations.append(self._situation(generation, policy, excerpts))
        decoding = [generation for generation in decoding if not generation.finished]
        load = load._replace(excerpts=_excerpt_lengths(decoding, situations))
        # Those whose prompts are still being read want the free rows too.
        planned = self.planner.plan(situations, load._replace(requests=max(1, len(queue.running))))
        plans = dict(zip(decoding, planned, strict=True))
        assignments = []
        for g in (g for g in rows if not g.finished):
            with self._failures.contained(g):
                assignments.append(
                    self._decode(g, plans[g], budget) if g in plans else self._prefill(g, rows[g])
                )
        return assignments, load

    def _prefill(self, generation: Generation, rows: int) -> Assignment:
        """The first token comes from the target alone, so it never waits for a drafter."""
        target, transcript = self._pool.target, generation.transcript
        if transcript.restore():
            return Assignment(generation, driver.compute([]), None)
        generation.prefilled += rows
        if rows == transcript.lag(target):
            return Assignment(
                generation, driver.compute([]), self._step(generation, Plan((target,)))
            )
        end = transcript.target.computed + rows
        if generation.unscored:
            return Assignment(generation, generation.score(target, end), None)
        return Assignment(generation, driver.compute([Call(transcript, target, end)]), None)

    def _decode(self, generation: Generation, plan: Plan, budget: Budget) -> Assignment:
        """While a drafter is too far behind to catch up in this round, the target goes on alone."""
        transcript, calls = generation.transcript, []
        plan = self._fitted(plan, generation)
        if plan.lengths and plan.lengths[-1]:
            for model in plan.chain[:-1]:
                if model in self._pool.models and transcript.lag(model) > _UNBUDGETED_LAG:
                    if rows := min(budget.catch_up(model, transcript), transcript.lag(model) - 1):
                        calls += self._chunks(transcript, model, rows)
                    if transcript.lag(model) - rows > _UNBUDGETED_LAG:
                        plan = Plan(plan.chain[-1:])
                        break
        return Assignment(generation, driver.compute(calls), self._step(generation, plan))

    @staticmethod
    def _chunks(transcript: Transcript, model: str, rows: int) -> list[Call]:
        start = transcript.state(model).computed
        ends = [*range(start + ROWS[-1], start + rows, ROWS[-1]), start + rows]
        return [Call(transcript, model, end, reach=CATCH_UP_REACH) for end in ends]

    def _situation(self, generation: Generation, policy: Policy, excerpts: Excerpts) -> Situation:
        """First settles how much of the text each drafter reads."""
        transcript, remaining = generation.transcript, generation.remaining
        situation = Situation(generation.band, generation.history, generation.produced, remaining)
        constraint = generation.chooser.sampler.constraint
        is_off = policy.decide(generation.request, self._pool.target).is_off
        if is_off or (constraint and not constraint.takes_drafts):
            return replace(situation, chain=(self._pool.target,))
        for name, context in self._excerptable.items():
            view, tokens = transcript.view(name), len(transcript.tokens)
            transcript.skip(name, excerpts.choose(name, context, view, tokens, situation))
        lags = {
            name: lag
            for name, drafter in generation.drafters.items()
            if (lag := drafter.lag(min(MAX_LENGTH, remaining - 1))) is not None
            and not (name in generation.failed_drafters or self._failures.is_banned(name))
        }
        unusable = self._pool.models.keys() - {*lags, self._pool.target}
        wish = policy.decide(generation.request, self._pool.target, unusable)
        offers = {}
        if wish.chain is None or wish.chain[0] not in self._pool.models:
            offers = {name: each.offer(MAX_LENGTH) for name, each in generation.drafters.items()}
        return replace(
            situation,
            lags=lags,
            offers={name: [p.confidence for p in offer] for name, offer in offers.items() if offer},
            chain=wish.chain,
            lengths=wish.lengths,
        )

    def _step(self, g: Generation, plan: Plan) -> Step:
        measure = self.planner.policy == "dsde" or self._rounds % _MEASURE_EVERY == 2
        passes = Passes(g.transcript, g.chooser, g.hints, self._pool.target, measure)
        return Step(g.transcript, passes, g.drafters, plan.chain, plan.lengths, plan.policy)

    def _fitted(self, plan: Plan, generation: Generation) -> Plan:
        """Speculation takes only pages that no request needs, and shrinks to fit them."""
        transcript = generation.transcript
        models, length = self._pool.models.keys() & plan.chain, len(transcript.tokens)
        if not (plan.lengths and plan.lengths[-1]):
            return plan
        states = []
        for model in models:
            try:
                states.append(transcript.state(model))  # This may tokenise the prompt again.
            except Exception as error:
                self._failures.drop(generation, model, error)
                return Plan(plan.chain[-1:])
        if min(state.room() for state in states) < length + plan.lengths[-1]:
            self._make_room()
        if (room := min(state.room() for state in states) - length) < 1:
            return Plan(plan.chain[-1:])
        plan = plan.at_most(room)
        transcript.reserve(models, length + plan.lengths[-1])
        return plan


def _excerpt_lengths(
    generations: list[Generation], situations: list[Situation]
) -> tuple[tuple[str, float], ...]:
    """For each drafter that some request gives an excerpt, the mean length of its texts."""
    views = defaultdict[str, list[TextView]](list)
    for generation, situation in zip(generations, situations, strict=True):
        for drafter in situation.lags:
            views[drafter].append(generation.transcript.view(drafter))
    return tuple(
        (drafter, fmean(view.length for view in each))
        for drafter, each in views.items()
        if any(view.skipped for view in each)
    )

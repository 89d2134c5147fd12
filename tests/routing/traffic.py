"""Batches of requests in a simulated world. The planner knows only what it has observed."""

import itertools
import random
from collections import Counter

from specrouter.routing.cost import CATCH_UP_REACH, MAX_LENGTH, Load
from specrouter.routing.history import History
from specrouter.routing.latency import PassSize
from specrouter.routing.planner import Planner, Situation
from specrouter.sampling.proposal import Proposal

_RUNNER_UP = 0.4  # The share of rejections at which the drafter's second choice is right.
_PROMPT_ROWS = 16  # What a new request adds to the target's pass. The rest is in the prefix cache.


class Request:
    """Its dice belong to its positions, so that two planners meet the same text."""

    def __init__(self, number, world, varied):
        self.world, self.history, self.produced = world, History(), 0
        rng = random.Random(number)
        self.prompt, self.length, self.difficulty = 0, 120, 1
        if varied:
            self.prompt, self.length = rng.choice((30, 100, 300, 1000)), rng.randrange(20, 200)
            self.difficulty = rng.choice((0.4, 0.8, 1, 1.8))
        positions = range(self.length + MAX_LENGTH)
        self.dice = [(rng.random(), rng.random(), rng.random()) for _ in positions]
        self.matched = [0]  # At each position: how many tokens before it repeat earlier text.
        for _ in positions:
            chance = self.matched[-1] / (self.matched[-1] + 1.5) or world.offers / 4
            self.matched.append(self.matched[-1] + 1 if rng.random() < min(chance, 0.9) else 0)
        self.computed = dict.fromkeys(world.costs, -self.prompt)

    def situation(self):
        *drafters, _ = self.world.costs
        return Situation(
            history=self.history,
            produced=self.produced,
            remaining=self.length - self.produced,
            lags={model: self.produced + 1 - self.computed[model] for model in drafters},
            offers={"ngram": [each.confidence for each in self.offer(self.produced, MAX_LENGTH)]},
        )

    def offer(self, position, most):
        matched = self.matched[position]
        return [Proposal(0, n / (n + 4)) for n in range(matched, matched + most) if matched]

    def proposal(self, pair, position):
        """With a confidence that is its chance of acceptance."""
        alpha = max(1e-3, self.world.acceptance[pair] ** self.difficulty)
        confidence = self.dice[position][0] ** (1 / alpha - 1)  # Its mean is alpha.
        if self.matched[position + 1] > 4:
            confidence = max(confidence, 0.9)
        return Proposal(0, confidence, runners_up=((1, _RUNNER_UP * (1 - confidence)),))

    def outcomes(self, drafter, start, draft):
        """Up to the first rejection."""
        right = [
            self.matched[i + 1] > 0 if drafter == "ngram" else self.dice[i][1] < each.confidence
            for i, each in enumerate(draft, start)
        ]
        reached = len(list(itertools.takewhile(bool, right))) + 1
        return list(zip((each.confidence for each in draft), right[:reached], strict=False))


class Traffic:
    """A number of requests at once. Each that ends makes room for another."""

    def __init__(self, world, policy="confidence", requests=1, varied=False, seed=0):
        """`varied` requests differ in prompt, length and difficulty."""
        self.world, self.requests, self.varied = world, requests, varied
        self.planner = Planner(world.profile(), policy, lookups=["ngram"])
        self.plans, self.tokens, self.ms = [], 0, 0.0
        self._running, self._numbers = [], itertools.count(1000 * seed)

    def run(self, rounds):
        """Returns the chain of each step."""
        first = len(self.plans)
        for _ in range(rounds):
            running = [each for each in self._running if each.produced < each.length]
            self._running, joining = running[: self.requests], max(0, self.requests - len(running))
            self._running += [
                Request(number, self.world, self.varied)
                for number in itertools.islice(self._numbers, joining)
            ]
            self._round(_PROMPT_ROWS * min(joining, 1) if self.varied else 0)
        return [plan.chain for plan in self.plans[first:]]

    def _round(self, prompt_rows):
        profile, running = self.planner.profile, self._running
        context = sum(each.prompt + each.produced for each in running) / len(running)
        load = Load(len(running), context, prompt_rows)
        plans = self.planner.plan([each.situation() for each in running], load)
        self.plans += plans
        steps = [self._step(*each) for each in zip(running, plans, strict=True)]
        calls = {step: next(step) for step in steps}
        while calls:  # The cheapest model that is waited on runs first.
            model = min((model for model, _ in calls.values()), key=list(self.world.costs).index)
            batch = [step for step in calls if calls[step][0] == model]
            sizes = [calls.pop(step)[1] for step in batch]
            sizes.append(PassSize(prompt_rows if model == profile.target else 0))
            size = PassSize(*map(sum, zip(*sizes, strict=True)))
            ms = float(self.world.latency(model).predict(*size))
            self.ms += ms
            profile.observe_pass(model, size, ms * self.world.rng.uniform(0.85, 1.15))
            calls |= {step: call for step in batch if (call := next(step, None))}

    def _step(self, request, plan):
        """Yields the passes that it needs, each as a model and a size."""
        chain, profile = plan.chain, self.planner.profile

        def observe(drafter, verifier, offered, outcomes):
            pair = profile.observed(drafter, verifier, 0.0)
            if verifier == profile.target:
                request.history.observe(profile.kind(drafter), pair, outcomes)
            profile.observe(drafter, verifier, 0.0, offered, outcomes)

        def verify(level, start, most, policy):
            model, rows = chain[level], Counter()
            draft = (yield from propose(level - 1, start, most, policy)) if most else []
            count = len(draft)
            if policy and draft:
                rows = Counter(row.place for row in policy.worth_verifying(draft, {}))
                count = len(rows)
            behind = start - request.computed[model] if model != profile.target else 0
            new_rows, context = 1 + (rows.total() or count), request.prompt + start
            scores = new_rows * context + behind * min(CATCH_UP_REACH, context - behind / 2)
            yield model, PassSize(new_rows + behind, context, scores)
            outcomes = request.outcomes(chain[level - 1], start, draft[: count + 1])
            if most and chain[level - 1 : level + 1] != ("ngram", profile.target):
                observe(chain[level - 1], model, bool(draft), outcomes)
            made = 1 + sum(right for _, right in outcomes[:count])
            for name in set(chain[: level + 1]) - {"ngram"}:
                reached = start + made if name == model else request.computed[name]
                request.computed[name] = min(reached, start + made)
            return made + (rows[made - 1] > 1 and request.dice[start + made - 1][2] < _RUNNER_UP)

        def propose(level, start, most, policy):
            if chain[level] == "ngram":
                return request.offer(start, most)
            draft = []
            while len(draft) < most and not (
                policy and draft and not policy.worth_extending(draft)
            ):
                end, left = start + len(draft), most - len(draft)
                room = min(plan.lengths[level - 1], left - 1) if level else 0
                made = yield from verify(level, end, room, policy and policy.below)
                pair = chain[level : level + 2]
                draft += [request.proposal(pair, end + i) for i in range(min(made, left))]
            return draft

        start = request.produced
        request.history.fade()
        made = yield from verify(len(chain) - 1, start, (0, *plan.lengths)[-1], plan.policy)
        offer = request.offer(start, made)  # It is judged whether or not it was used.
        observe("ngram", profile.target, bool(offer), request.outcomes("ngram", start, offer))
        request.produced = min(request.length, start + made)
        self.tokens += request.produced - start

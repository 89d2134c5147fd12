"""Steps played out with dice and a table of costs: no model, and no clock."""

import random
from dataclasses import dataclass, field

from specrouter.routing.agreement import Agreement, Average
from specrouter.routing.cost import Load
from specrouter.routing.history import History
from specrouter.routing.latency import PassSize
from specrouter.routing.planner import Planner, Situation
from specrouter.routing.profile import Profile
from tests import tiny


@dataclass
class World:
    costs: dict  # By model, cheapest first: (one row, each row once arithmetic is the limit)
    acceptance: dict  # By pair
    offers: float = 0.5
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def profile(self):
        """One that knows the truth."""
        pairs = {
            (*pair, 0.0): Agreement(
                Average(alpha, 400), Average(self.offers if pair[0] == "ngram" else 1, 400)
            )
            for pair, alpha in self.acceptance.items()
        }
        return Profile({name: tiny.latency(*cost) for name, cost in self.costs.items()}, pairs)

    def step(self, chain, lengths, on_pass, on_verdict=lambda pair, outcomes: None):
        """Returns the tokens made."""

        def verify(level, room):
            drafted = propose(level - 1, room) if room else 0
            on_pass(chain[level], drafted + 1)
            outcomes = []
            while len(outcomes) < drafted and all(outcomes):
                outcomes.append(self.rng.random() < self.acceptance[chain[level - 1], chain[level]])
            if outcomes:
                on_verdict(chain[level - 1 : level + 1], outcomes)
            return sum(outcomes) + 1

        def propose(level, most):
            if chain[level] == "ngram":
                return most if self.rng.random() < self.offers else 0
            made = 0
            while made < most:
                made += verify(level, min(lengths[level - 1], most - made - 1) if level else 0)
            return made

        return verify(len(chain) - 1, lengths[-1] if lengths else 0)

    def ms_per_token(self, plan, steps=3000):
        profile, passes = self.profile(), {}

        def count(*key):
            passes[key] = passes.get(key, 0) + 1

        tokens = sum(self.step(plan.chain, plan.lengths, count) for _ in range(steps))
        return sum(n * float(profile.pass_ms(*key)) for key, n in passes.items()) / tokens


class Traffic:
    """Requests of 40 steps, planned live. The planner knows only what it has observed."""

    def __init__(self, world):
        self.world = world
        self.planner = Planner(world.profile(), "fixed", lookups=["ngram"])
        self.requests = 1

    def run(self, steps):
        """Returns the chain of each step."""
        profile, chains = self.planner.profile, []
        lags = dict.fromkeys(list(self.world.costs)[:-1], 1)

        def on_pass(model, rows):
            truth = tiny.latency(*self.world.costs[model]).predict(rows * self.requests)
            noise = self.world.rng.uniform(0.85, 1.15)
            profile.observe_pass(model, PassSize(rows * self.requests), float(truth) * noise)

        def on_verdict(pair, accepted):
            record, outcomes = profile.observed(*pair, 0.0), [(0.5, a) for a in accepted]
            if pair[1] == profile.target:
                history.observe(self.planner.profile.kind(pair[0]), record, outcomes)
            record.observe(True, outcomes)

        for step in range(steps):
            if step % 40 == 0:
                history = History()
            [plan] = self.planner.plan([Situation(history=history, lags=lags)], Load(self.requests))
            history.fade()
            self.world.step(plan.chain, plan.lengths, on_pass, on_verdict)
            chains.append(plan.chain)
        return chains

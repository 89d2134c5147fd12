"""Steps played out with dice and a table of costs: no model, and no clock."""

import random
from dataclasses import dataclass, field

from specrouter.routing.agreement import Agreement, Average
from specrouter.routing.profile import Profile
from tests import tiny


@dataclass
class World:
    costs: dict  # By model, cheapest first: (one row, each row once arithmetic is the limit)
    acceptance: dict  # By pair
    offers: float = 0.5
    context_share: float = 0  # Of a model's pass of one row, for each position that it reads.
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def latency(self, model):
        latency = tiny.latency(*self.costs[model])
        latency.per_context = self.context_share * self.costs[model][0]
        latency.per_score = latency.per_context / 5
        return latency

    def profile(self):
        """One that knows the truth."""
        pairs = {
            (*pair, 0.0): Agreement(
                Average(alpha, 400), Average(self.offers if pair[0] == "ngram" else 1, 400)
            )
            for pair, alpha in self.acceptance.items()
        }
        return Profile({name: self.latency(name) for name in self.costs}, pairs)

    def step(self, chain, lengths, on_pass):
        """Returns the tokens made."""

        def verify(level, room):
            drafted = propose(level - 1, room) if room else 0
            on_pass(chain[level], drafted + 1)
            outcomes = []
            while len(outcomes) < drafted and all(outcomes):
                outcomes.append(self.rng.random() < self.acceptance[chain[level - 1], chain[level]])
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

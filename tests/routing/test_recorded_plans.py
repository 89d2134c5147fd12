"""The planner's plans on simulated traffic, and the speed that they give.

To record them again, run `python -m tests.routing.test_recorded_plans`. One run's speed moves by
a few percent with the dice, so compare two planners over several values of `Traffic`'s seed.
"""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from tests.routing.simulation import World
from tests.routing.traffic import Traffic

RECORD = Path(__file__).with_name("recorded_plans.json")
POOLS = {  # Each model's time for one row, and for each row once arithmetic is the limit.
    "few free rows": {"small": (4, 0.7), "middle": (34, 6), "big": (114, 9.5)},
    "many free rows": {"small": (2, 0.03), "middle": (6, 0.1), "big": (40, 0.6)},
}
ROUNDS = {1: 200, 4: 100, 16: 50}  # By the number of requests at once.
CASES = {
    f"{pool}, {policy}, {requests} at once": (pool, policy, requests)
    for pool, policy, requests in product(POOLS, ("confidence", "fixed"), ROUNDS)
}


def play(pool, policy, requests):
    acceptance = {("small", "middle"): 0.7, ("small", "big"): 0.68, ("middle", "big"): 0.9}
    acceptance |= {("ngram", model): 0.5 for model in POOLS[pool]}
    world = World(POOLS[pool], acceptance, offers=0.3, context_share=6e-5)
    traffic = Traffic(world, policy, requests, varied=True)
    steps = Counter(map(" ".join, traffic.run(ROUNDS[requests])))
    return {
        "ms_per_token": round(traffic.ms / traffic.tokens, 2),
        "planned_tokens": sum(plan.lengths[-1] for plan in traffic.plans if plan.lengths),
        "steps": dict(sorted(steps.items())),
    }


@pytest.mark.parametrize("case", CASES)
def test_the_plans_are_those_recorded(case):
    assert play(*CASES[case]) == json.loads(RECORD.read_text())[case]


if __name__ == "__main__":
    lines = (f'  "{case}": {json.dumps(play(*settings))}' for case, settings in CASES.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")

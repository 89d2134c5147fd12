import random
from itertools import combinations, pairwise, product

import numpy as np
import pytest

from specrouter.routing.agreement import Agreement, Average
from specrouter.routing.cost import MAX_LENGTH, Costs, Load
from specrouter.routing.history import MODELS, History
from specrouter.routing.latency import ROWS
from specrouter.routing.lengths import ConfidencePolicy, dsde_length, rows_for
from specrouter.routing.planner import Planner, Situation
from specrouter.sampling.rules import Proposal
from tests.routing.simulation import World
from tests.routing.traffic import Traffic

ALONE, SMALL, MIDDLE = ("big",), ("small", "big"), ("middle", "big")
LAGS = {"small": 1, "middle": 1}


def usual():
    return World(
        {"small": (5, 0.5), "middle": (20, 3), "big": (100, 10)},
        {SMALL: 0.75, MIDDLE: 0.8, ("small", "middle"): 0.5}
        | {("ngram", name): 0.0 for name in ("small", "middle", "big")},
        offers=0,
    )


@pytest.fixture(params=["confidence", "fixed"])
def traffic(request):
    return Traffic(usual(), request.param)


def random_world(seed):
    rng, names = random.Random(seed), ["small", "middle", "big"]
    times = [*sorted(100 * 10 ** rng.uniform(-2.2, -0.1) for _ in range(2)), 100]
    costs = {name: (ms, ms / rng.uniform(2, 20)) for name, ms in zip(names, times, strict=True)}
    pairs = combinations(["ngram", *names], 2)
    return World(costs, {pair: rng.uniform(0.1, 0.95) for pair in pairs}, rng.random())


def plan(world, policy="fixed", load=None, **situation):
    planner = Planner(world.profile(), policy, lookups=["ngram"])
    return planner.plan([Situation(**{"lags": LAGS} | situation)], load or Load())[0]


@pytest.mark.parametrize("seed", range(12))
def test_predictions_match_simulated_steps_and_the_first_plan_is_the_best(seed):
    world = random_world(seed)
    ranked = Planner(world.profile(), lookups=["ngram"]).rank(0.0, Load())
    assert len(ranked) == 8
    simulated = [world.ms_per_token(each) for each in ranked]
    assert [each.ms_per_token for each in ranked] == pytest.approx(simulated, rel=0.06)
    costs = Costs(world.profile(), 0.0, Load())
    for chain in (each.chain for each in ranked):
        for lengths in product((1, 3, 8), repeat=len(chain) - 1):
            assert (
                ranked[0].ms_per_token <= Planner.predict(chain, lengths, costs).ms_per_token + 1e-9
            )
    pinned = Planner.predict(("small", "middle", "big"), (2, 5), costs)
    assert pinned.ms_per_token == pytest.approx(world.ms_per_token(pinned), rel=0.06)


def test_three_levels_are_chosen_when_they_are_best():
    world = usual()
    world.costs["small"] = (1, 0.1)
    world.acceptance |= {SMALL: 0.5, MIDDLE: 0.92, ("small", "middle"): 0.8}
    assert plan(world).chain == ("small", "middle", "big")


@pytest.mark.parametrize("policy", ["confidence", "fixed"])
def test_a_steady_world_does_not_make_the_plan_flap(policy):
    world = usual()
    world.costs["middle"], world.acceptance[MIDDLE] = (5.2, 0.5), 0.75
    chains = Traffic(world, policy).run(400)
    assert sum(a != b for a, b in pairwise(chains)) <= 20


def test_a_drafter_that_stops_agreeing_is_replaced(traffic):
    assert traffic.run(100).count(SMALL) > 90
    traffic.world.acceptance |= {SMALL: 0.1, ("small", "middle"): 0.1}
    traffic.run(200)
    assert [chain[-2:] for chain in traffic.run(300)].count(MIDDLE) > 270
    assert traffic.run(100).count(MIDDLE) > 90  # It is tried below the middle model, and dropped.


def test_a_model_does_not_keep_its_place_only_because_it_ran_on_easier_traffic():
    traffic = Traffic(usual(), "fixed")
    traffic.world.acceptance |= {SMALL: 0.86, MIDDLE: 0.89}
    traffic.run(400)
    small, middle = (traffic.planner.profile.pairs[*c, 0.0].acceptance for c in (SMALL, MIDDLE))
    assert middle.weight == 400  # It has not run.
    assert 0.8 < small.value < middle.value < 0.9


def test_speculation_goes_off_when_no_drafter_agrees(traffic):
    traffic.world.acceptance |= {SMALL: 0, MIDDLE: 0}
    traffic.run(400)
    assert traffic.run(200).count(ALONE) > 180


def test_a_drafter_that_becomes_slow_is_replaced(traffic):
    traffic.world.costs["small"] = (60, 6)
    traffic.run(40)
    assert traffic.run(100).count(MIDDLE) > 90


def test_speculation_goes_off_under_load_and_comes_back_at_once(traffic):
    traffic.requests = 32
    assert set(traffic.run(50)) == {ALONE}
    traffic.requests = 1
    assert traffic.run(1) == [SMALL]


def test_a_batch_that_could_not_gain_drafts_again_soon_after_it_can(traffic):
    traffic.requests = 32
    traffic.run(3)
    traffic.planner.profile.latencies["big"].by_rows = [100.0] * len(ROWS)
    traffic.world.costs["big"] = (100, 0)
    assert SMALL in traffic.run(8)


def test_a_slower_machine_changes_predictions_but_not_the_plan(traffic):
    before = traffic.planner.rank(0.0, Load())[0].ms_per_token
    traffic.world.costs = {name: (2 * a, 2 * b) for name, (a, b) in traffic.world.costs.items()}
    assert traffic.run(100).count(SMALL) > 90
    assert traffic.planner.rank(0.0, Load())[0].ms_per_token == pytest.approx(2 * before, rel=0.2)


def test_a_request_that_rejects_everything_backs_off_and_later_tries_again():
    world, history = usual(), History()
    for _ in range(40):
        history.observe(MODELS, world.profile().agreement(*SMALL, 0.0), [(0.5, False)])
    assert plan(world, history=history).lengths[-1:] <= (1,)
    for _ in range(200):
        history.fade()
    assert plan(world, history=history).lengths == plan(world).lengths


def test_an_easy_request_does_not_make_a_weak_drafter_look_strong():
    history = History()
    history.observe(MODELS, Agreement(Average(0.8, 400)), [(0.5, True)] * 15)
    assert history.adjusted(MODELS, 0.8) == pytest.approx(8 / 9)
    assert history.adjusted(MODELS, 0.2) == pytest.approx(1 / 3)


def test_with_no_profile_a_dear_strong_drafter_is_found_beside_a_cheap_weak_one():
    def ms_per_token(seed, cold):
        """From the 150th token on."""
        world = usual()
        world.costs |= {"small": (2, 0.1), "middle": (35, 1), "big": (100, 3)}
        world.acceptance |= {SMALL: 0.4, ("small", "middle"): 0.4, MIDDLE: 0.95}
        traffic = Traffic(world, "fixed", seed=seed)
        if cold:
            traffic.planner.profile.pairs.clear()
        while traffic.tokens < 150:
            traffic.run(1)
        traffic.ms = traffic.tokens = 0
        while traffic.tokens < 600:
            traffic.run(1)
        return traffic.ms / traffic.tokens

    cold, warm = (sum(ms_per_token(seed, start) for seed in range(6)) for start in (True, False))
    assert cold < 1.05 * warm


def test_a_drafter_that_fills_a_block_pays_for_it_once_and_is_cut_to_the_rows_that_pay():
    world = usual()
    world.costs |= {"small": (1, 0.1), "big": (100, 20)}  # Five rows are free.
    profile = world.profile()
    profile.latencies["small"].per_draft = 60
    situation = Situation(lags={"small": 1})
    [fixed] = Planner(profile, "fixed").plan([situation], Load(1, 0))
    assert (fixed.chain, fixed.lengths) == (SMALL, (4,))
    costs = Costs(profile, 0.0, Load(1, 0))
    assert Planner.predict(SMALL, (1,), costs).ms_per_token == pytest.approx(161 / 1.75)
    assert Planner(profile).plan([situation], Load(1, 0))[0].policy.draft_ms == pytest.approx(1)


def test_catching_up_is_charged_against_what_remains():
    far_behind = {"small": 2000}
    assert plan(usual(), lags=far_behind, remaining=8).chain == ALONE
    assert plan(usual(), lags=far_behind, remaining=500).chain == SMALL


def test_a_lookup_is_used_only_for_a_confident_offer():
    assert plan(usual(), offers={"ngram": [0.2] * 12}).chain == SMALL
    assert plan(usual(), offers={"ngram": [0.99] * 12}).chain == ("ngram", "big")


def test_a_model_that_is_right_where_a_good_lookup_is_and_elsewhere_too_is_preferred():
    assert plan(usual(), offers={"ngram": [0.8] * 12}).chain == SMALL


def test_a_lone_copy_in_a_full_tile_pays_for_the_whole_of_the_next():
    profile = usual().profile()
    profile.latencies["big"].by_rows = [100 * (1 + 0.5 * ((rows - 1) // 6)) for rows in ROWS]

    def lengths(requests):
        batch = [Situation(offers={"ngram": [0.99]}), *(Situation() for _ in range(requests - 1))]
        return Planner(profile, lookups=["ngram"]).plan(batch, Load(requests))[0].lengths

    assert (lengths(5), lengths(6)) == ((1,), ())


def test_a_length_never_passes_max_tokens():
    assert plan(usual(), "confidence", remaining=3).lengths == (2,)
    assert plan(usual(), chain=SMALL, lengths=(9,), remaining=1).lengths == (0,)


def test_the_cap_holds_a_long_draft_to_the_mean_of_its_batch():
    world, easy, hard = usual(), History(), History()
    world.costs["big"] = (100, 1)
    pair = world.profile().agreement(*SMALL, 0.0)
    easy.observe(MODELS, pair, [(0.5, True)] * 200)
    hard.observe(MODELS, pair, [(0.5, False)] * 5)
    batch = [Situation(history=history, lags={"small": 1}) for history in (easy, hard)]
    free, capped = (
        [p.lengths[-1] for p in Planner(world.profile(), "fixed", cap).plan(batch, Load(2))]
        for cap in (False, True)
    )
    assert capped == [-(-sum(free) // 2), free[1]]
    assert capped[0] < free[0]


def verified(policy, draft, sequels=None):
    return {row[1:] for row in policy.worth_verifying(draft, sequels or {})}


def test_confidence_extends_a_sure_draft_and_trims_a_doubtful_one():
    verify_ms = np.maximum(100, 25 * np.arange(1.0, MAX_LENGTH + 2))
    policy = ConfidencePolicy(Agreement(Average(0.75, 1)), 0.75, 50, 5, verify_ms)
    sure, unsure = Proposal(1, 0.99), Proposal(1, 0.3)
    assert policy.worth_extending([sure] * 6)
    assert not policy.worth_extending([unsure] * 2)
    assert verified(policy, [*[sure] * 5, unsure, sure]) == {(place, ()) for place in range(5)}
    torn = Proposal(1, 0.5, runners_up=((7, 0.4), (8, 0.05)))
    assert verified(policy, [sure, torn, unsure]) == {(0, ()), (1, ()), (1, (7,))}


def test_a_runner_up_is_drafted_on_from_only_where_rows_are_free():
    def policy(free):
        verify_ms = np.maximum(100, 100 / free * np.arange(1.0, MAX_LENGTH + 2))
        return ConfidencePolicy(Agreement(Average(0.75, 1)), 0.75, 50, 5, verify_ms, growth_ms=5)

    sure, torn = Proposal(9, 0.99), Proposal(1, 0.5, runners_up=((7, 0.45),))
    for free, ends in ((3, []), (8, [(0, (7,))])):
        rows = policy(free).worth_verifying([torn], {})
        assert [row[1:] for row in policy(free).worth_growing(rows, 1, ())] == ends
    sequels = {(0, (7,)): sure, (0, (7, 9)): sure}
    assert verified(policy(8), [torn], sequels) == {(0, ()), (0, (7,)), (0, (7, 9)), (0, (7, 9, 9))}


@pytest.mark.parametrize("confidence", [1.0, 1 + 1e-7])
def test_a_confidence_that_rounds_to_one_leaves_runners_up_a_finite_chance(confidence):
    pair = Agreement(Average(0.75, 1))
    draft = [Proposal(1, confidence, runners_up=((7, 1.0), (8, 0.0)))]
    accepted = pair.chance(1.0)
    assert [row.chance for row in rows_for(pair, draft, {})] == [accepted, 1 - accepted, 0]


def test_dsde_is_long_only_while_divergence_is_small_and_steady():
    assert dsde_length([0.001] * 30) == 8
    assert dsde_length([0.2] * 5) == 5  # (1 − (e^0.4 − 1)) × 6 + 2
    assert dsde_length([0.7] * 30) == dsde_length([]) == 2


def batch_of(world, histories, **situation):
    batch = [Situation(history=each, lags={"small": 1}, **situation) for each in histories]
    return Planner(world.profile(), "fixed").plan(batch, Load(len(batch)))


def test_a_batchs_few_free_rows_go_to_its_easiest_requests():
    world, easy = usual(), History()
    world.costs |= {"small": (1, 0.1), "big": (96, 8)}  # Twelve rows are free.
    world.acceptance[SMALL] = 0.5
    easy.observe(MODELS, world.profile().agreement(*SMALL, 0.0), [(0.5, True)] * 40)
    plans = batch_of(world, [*(History() for _ in range(9)), easy])
    assert plans[-1].chain == SMALL
    assert sum(sum(plan.lengths) for plan in plans) == 2


def test_a_request_that_would_draft_alone_bears_the_drafters_whole_pass():
    world, hopeless = usual(), History()
    world.costs |= {"small": (20, 0.1), "big": (100, 1)}
    hopeless.observe(MODELS, world.profile().agreement(*SMALL, 0.0), [(0.5, False)] * 200)
    assert {plan.chain for plan in batch_of(world, [History() for _ in range(8)])} == {SMALL}
    assert {plan.chain for plan in batch_of(world, [History(), *[hopeless] * 7])} == {ALONE}

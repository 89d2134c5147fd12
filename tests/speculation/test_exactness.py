"""The output is the target's own, whatever drafts for it and whatever runs beside it."""

import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from specrouter.engine.policy import Policy, parse_speculation
from specrouter.intake.checks import build_request
from specrouter.routing.lengths import POLICIES
from specrouter.sampling import rules
from specrouter.sampling.draws import rows_of
from specrouter.sampling.sampler import Sampler
from tests import tiny
from tests.speculation.exactness import (
    DRAFTERS,
    assert_identical,
    batches,
)


@settings(max_examples=200)
@given(batch=batches, policy=st.sampled_from(POLICIES), pages=st.sampled_from([7, 10, 100]))
def test_output_is_the_targets_for_any_chain_batch_and_sampling(pool, batch, policy, pages):
    assert_identical(pool, batch, tiny.Bench(pool, pages, length_policy=policy))


def noise_by_draw(patch):
    def noisy(rule, scores, positions):
        rule.draws = getattr(rule, "draws", 0) + 1
        return scores + rules.gumbel(rule.draws, scores[0])

    patch.setattr(rules.SharedNoise, "_noisy", noisy)


def penalties_see_the_draft(patch):
    adjusted = Sampler.adjusted

    def see_all(sampler, logits, tokens, rows):
        return adjusted(sampler, logits, tokens, rows_of(tokens, 1) * len(rows))

    patch.setattr(Sampler, "adjusted", see_all)


@pytest.mark.parametrize("fault", [noise_by_draw, penalties_see_the_draft])
def test_the_comparison_catches_a_fault(pool, monkeypatch, fault):
    fault(monkeypatch)

    @settings(max_examples=200, phases=[Phase.generate], report_multiple_bugs=False)
    @given(batches)
    def check(batch):
        assert_identical(pool, batch, tiny.Bench(pool))

    with pytest.raises(AssertionError, match="the tokens differ"):
        check()


def test_output_survives_preemption_prefix_hits_and_a_new_chain_at_every_step(pool):
    rng, bench = random.Random(0), tiny.Bench(pool, pages=12)
    sampling = {"max_tokens": 70, "temperature": 0.7, "ignore_eos": True}
    batch = [([*range(40), 50 + i], sampling | {"seed": i}, None) for i in range(5)]

    def repin():
        chain = [name for name in ["ngram", *DRAFTERS] if rng.random() < 0.5] + ["big"]
        lengths = [rng.randint(1, 6) for _ in chain[1:]]
        bench.scheduler.policy = Policy(
            parse_speculation({"chain": chain, "lengths": lengths}, pool)
        )

    assert_identical(pool, batch, bench, repin)
    assert bench.scheduler.queue.preemptions > 0
    assert bench.rows("big")[1] < 41  # The second prompt came mostly from the cache.
    assert all(len(bench.output(request).metrics.chains) > 5 for request in bench.heard)


@pytest.mark.parametrize("rule", ["pool", "classical_pool"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_target_as_its_own_drafter_is_always_accepted(request, rule, temperature):
    pool = request.getfixturevalue(rule)
    [output] = tiny.Bench(pool).run(
        build_request(
            pool,
            "abc",
            max_tokens=61,
            temperature=temperature,
            seed=0,
            top_p=0.9,
            frequency_penalty=0.5,
            ignore_eos=True,
            speculation={"chain": ["twin", "big"], "lengths": [5]},
        )
    )
    assert output.metrics.report() == {
        "num_spec_steps": 10,
        "num_draft_tokens": 50,
        "num_accepted_draft_tokens": 50,
        "draft_acceptance_rate": 1.0,
        "mean_acceptance_length": 6.0,
        "acceptance_histogram": [0, 0, 0, 0, 0, 10],
        "chains": [{"chain": ["twin", "big"], "steps": 10}],
    }


def test_runners_up_save_steps_and_change_no_token(pool):
    settings = {"max_tokens": 300, "seed": 0, "frequency_penalty": 0.3, "ignore_eos": True}
    [off], [plain], [branching] = (
        tiny.Bench(pool, branches=branches).run(
            build_request(pool, "abc", speculation=choice, **settings)
        )
        for choice, branches in (
            ("off", False),
            ({"chain": ["far", "big"]}, False),
            ({"chain": ["far", "big"]}, True),
        )
    )
    assert branching.token_ids == plain.token_ids == off.token_ids
    assert branching.metrics.chains.total() < 0.95 * plain.metrics.chains.total()


def test_only_drafters_leave_out_rare_tokens(pool, monkeypatch):
    def answers():
        chain = {"chain": ["twin", "big"], "lengths": [2]}
        settings = {"max_tokens": 8, "ignore_eos": True, "logprobs": 20, "speculation": chain}
        requests = (build_request(pool, [2, 3] * 20, seed=seed, **settings) for seed in range(4))
        outputs = tiny.Bench(pool).run(*requests)
        return [o.logprobs for o in outputs], sum(o.metrics.rejections for o in outputs)

    whole, rejections = answers()
    assert rejections == 0
    for model in pool.models.values():
        monkeypatch.setattr(model.executor, "frequent", 32)
    narrow, rejections = answers()
    assert narrow == whole
    assert rejections > 0

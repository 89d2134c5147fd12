"""Tests of a distribution are seeded. With a new seed, each fails by chance 1 time in 10,000."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from specrouter.intake.checks import build_request
from specrouter.node import Node
from specrouter.sampling import rules
from specrouter.sampling.divergence import divergences
from specrouter.sampling.noise import gumbel, key_of
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from tests import tiny

CHANCE = 1e-4
LOGITS = np.random.default_rng(0).normal(0, 2, 300).astype(np.float32)
PROMPT = [5, 6, 7, 5, 6]
both_kinds = pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def fit_to_target(pool, chain):
    """The p-value of the joint distribution of four tokens, against transformers' own."""
    model, expected = tiny.model(), {(): 1.0}
    for _ in range(4):
        inputs = torch.tensor([[*PROMPT, *path] for path in expected])
        top = (model(inputs).logits[:, -1].detach().double() / 0.8).topk(3)
        expected = {
            (*path, int(token)): chance * float(p)
            for (path, chance), ids, ps in zip(
                expected.items(), top.indices, top.values.softmax(-1), strict=True
            )
            for token, p in zip(ids, ps, strict=True)
        }
    settings = {"max_tokens": 5, "temperature": 0.8, "top_k": 3, "ignore_eos": True}
    speculation = {"chain": chain, "lengths": [2, 3][-len(chain) + 1 :]}
    requests = [
        build_request(pool, PROMPT, seed=seed, speculation=speculation, **settings)
        for seed in range(2500)
    ]
    seen = Counter(tuple(output.token_ids[:4]) for output in tiny.Bench(pool).run(*requests))
    assert seen.keys() <= expected.keys()
    return stats.chisquare(
        [seen[path] for path in expected], [2500 * p for p in expected.values()]
    ).pvalue


def test_shared_noise_follows_the_targets_distribution(pool):
    assert fit_to_target(pool, ["far", "near", "big"]) > CHANCE


@pytest.mark.parametrize("chain", [["far", "big-2-layers", "big"], ["ngram", "far", "big"]])
def test_the_classical_rule_follows_it_through_three_levels(classical_pool, chain):
    assert classical_pool.promise == "in distribution"
    assert fit_to_target(classical_pool, chain) > CHANCE


def test_the_fit_catches_a_rule_that_ignores_the_residual(classical_pool, monkeypatch):
    choose = rules.Classical.choose

    def resample(rule, scores, positions, below):
        proposed = [proposal.token for proposal in below] + [-1] * (len(scores) - len(below))
        tokens = choose(rule, scores, positions, below)
        return np.where(tokens == proposed, tokens, choose(rule, scores, positions, ()))

    monkeypatch.setattr(rules.Classical, "choose", resample)
    assert fit_to_target(classical_pool, ["far", "big-2-layers", "big"]) < CHANCE


def test_noise_is_gumbel_independent_between_positions_and_alike_in_torch():
    row = np.zeros(200_000, np.float32)
    first, second = (gumbel(key_of(7, 0, position), row) for position in (0, 1))
    assert stats.kstest(first, "gumbel_r").pvalue > CHANCE
    assert stats.pearsonr(first, second).pvalue > CHANCE
    assert stats.pearsonr(first[1:], first[:-1]).pvalue > CHANCE
    np.testing.assert_allclose(gumbel(key_of(7, 0, 0), torch.from_numpy(row)), first, atol=1e-5)


@both_kinds
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(20, 1, 0), (300, 0.7, 0), (300, 1, 0.1), (30, 0.9, 0.02)]
)
def test_filters_and_the_repetition_penalty_match_transformers(kind, top_k, top_p, min_p):
    history = np.argsort(LOGITS)[[-1, -3, 0]].tolist()
    expected = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )(torch.tensor([history]), torch.tensor(LOGITS[None]))[0]
    sampler = Sampler(Sampling(0.7, top_k, top_p, min_p, repetition_penalty=1.3), 2, frozenset())
    scores = torch.as_tensor(sampler.scores(kind(LOGITS[None]), history, [Node(2, history[2])]))[0]
    assert torch.equal(scores.isfinite(), expected.isfinite())
    np.testing.assert_allclose(scores.softmax(0), expected.softmax(0), atol=1e-6)


@both_kinds
def test_penalties_count_the_answer_before_the_position_and_nothing_else(kind):
    sampling = Sampling(
        0, presence_penalty=1, frequency_penalty=0.25, logit_bias={4: 3}, min_tokens=4
    )
    logits, rows = kind(np.zeros((3, 6), np.float32)), [Node(3, 2), Node(4, 3), Node(3, 1)]
    scores = Sampler(sampling, 1, frozenset([5])).scores(logits, [0, 1, 1, 2, 3], rows)
    assert scores.tolist() == [
        [0, -1.5, -1.25, 0, 3, -np.inf],
        [0, -1.5, -1.25, -1.25, 3, 0],
        [0, -1.75, 0, 0, 3, -np.inf],
    ]
    assert not logits.any()


@both_kinds
def test_divergence_is_total_variation_and_kl(kind):
    p, q = np.array([[0.5, 0.3, 0.2]], np.float32), np.array([[0.2, 0.7, 0.1]], np.float32)
    drafter, verifier = kind(np.log(q)), kind(np.log(p) + 3)
    assert [float(row[0]) for row in divergences(drafter, verifier, 1)] == pytest.approx(
        [0.4, stats.entropy(p[0], q[0])], abs=1e-5
    )
    assert divergences(drafter, verifier, 0)[0][0] == 1

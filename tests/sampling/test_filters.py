"""Sampling without a full sort, and without all of the noise, gives the tokens that those give."""

import numpy as np
import pytest

from specrouter.node import Node
from specrouter.sampling import draws, noise, rules, shortlist
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from tests.sampling import plain

ROWS = [Node(0, 0), Node(1, 0)]


def logits_of(rng, vocabulary):
    """From flat to peaked, with ties or with masked tokens."""
    logits = rng.normal(0, rng.choice([0.01, 1, 3]), (2, vocabulary))
    logits[:, rng.integers(0, vocabulary, 30)] += rng.exponential(rng.choice([1, 5]), (2, 30))
    if (step := rng.choice([0, 0, 1 / 16, 2])) > 0:
        logits = np.round(logits / step) * step
    logits[:, 1:][rng.random((2, vocabulary - 1)) < rng.choice([0, 0, 0.99])] = -np.inf
    return logits.astype(np.float32)


def drawn(logits, sampling, drafting=False):
    rule = rules.SharedNoise(sampling, sampling.seed)
    chooser = draws.Chooser(Sampler(sampling, 1, frozenset()), rule)
    draw = draws.Draw(chooser, [0, 0], ROWS, drafting=drafting)
    return draws.draw_all([(draw, logits)], logits)[0]


def assert_as_defined(logits, sampling):
    expected = [plain.scores(row, sampling, [0], 1) for row in logits]
    scores = Sampler(sampling, 1, frozenset()).scores(logits, [0, 0], ROWS)
    np.testing.assert_array_equal(scores, expected)
    tokens = [plain.noisy(row, sampling, at).argmax() for at, row in enumerate(expected, 1)]
    for drafting in (False, True):
        assert [proposal.token for proposal in drawn(logits, sampling, drafting)] == tokens


@pytest.mark.parametrize(("vocabulary", "cases"), [(1, 20), (7, 200), (999, 500), (152_000, 25)])
def test_scores_and_tokens_are_those_of_the_definition(vocabulary, cases):
    rng = np.random.default_rng(vocabulary)
    for seed in range(cases):
        sampling = Sampling(
            temperature=float(rng.choice([0.01, 0.6, 1, 2.5])),
            top_k=int(rng.choice([0, 0, 0, -1, 1, 20, 500, 2**40])),
            top_p=float(rng.choice([1, 1 - 1e-7, 0.95, 0.5, 1e-9, rng.random()])),
            min_p=float(rng.choice([0, 0, 0.05, 1])),
            seed=seed,
        )
        assert_as_defined(logits_of(rng, vocabulary), sampling)


@pytest.mark.parametrize(
    ("chosen", "reached"),
    [
        ([1, 2, 3], [0, 1, 2]),
        ([6], [0]),
        ([1, 6], [0, 1]),
        ([4, 5, 2], [0, 3, 4]),
        ([4, 2], [0, 3]),
    ],
)
def test_a_verifier_samples_only_the_rows_that_it_reaches(chosen, reached):
    """The draft is 1 and 2, and a branch has 4 and 5 in their place."""
    rows = [*draws.rows_of([0, 1, 2], 3), Node(1, 4), Node(2, 5, (4,))]
    logits = np.full((5, 7), np.nan, np.float32)  # Sampling one of these would be an error.
    logits[reached] = 100 * np.eye(7)[chosen]
    sampling = Sampling(0.7, 3, 0.9, seed=0)
    chooser = draws.Chooser(Sampler(sampling, 1, frozenset()), rules.SharedNoise(sampling, 0))
    draw = draws.Draw(chooser, [0, 1, 2], rows, verifying=True)
    [proposals] = draws.draw_all([(draw, logits)], logits)
    assert [proposals[row].token for row in reached] == chosen


def test_no_noise_passes_the_bounds_that_unfiltered_sampling_relies_on(monkeypatch):
    for key in (0, -(2**63), 2**63 - 1, 12345):
        drawn, lucky = noise.gumbel(key, np.empty(152_000)), noise.lucky_tokens(key, 152_000)
        assert np.delete(drawn, lucky).max() < noise.LUCKY_NOISE < drawn[lucky].min() + 0.02
    monkeypatch.setattr(noise, "ROUNDS", ())  # Token 0's bits are then the key's.
    assert noise.LEAST_NOISE < noise.gumbel(-1, np.empty(1))[0] < noise.LEAST_NOISE + 0.02


def test_with_no_filter_a_token_far_down_the_tail_wins_when_it_should():
    logits, winners = np.full((2, 152_000), -12, np.float32), set()
    logits[:, 7] = 0
    for seed in range(12):
        assert_as_defined(logits, Sampling(1, seed=seed))
        winners |= {proposal.token for proposal in drawn(logits, Sampling(1, seed=seed))}
    assert {7} < winners


def assert_as_defined_at_the_edges(monkeypatch, spread):
    """Top-p is a running sum itself, or the next float, and the least token that is kept wins."""
    rng = np.random.default_rng(0)
    for _ in range(60):
        logits = rng.normal(0, spread, (2, 5000)).astype(np.float32)
        ranks = np.argsort(np.argsort(-logits[0])).astype(np.float32)
        monkeypatch.setattr(shortlist, "gumbel_of", lambda _, tokens, r=ranks: 99 * r[tokens])
        edge = rng.choice(plain.cumulative(-np.sort(logits[0].max() - logits[0]))[:30])
        for top_p in (edge, np.nextafter(edge, 1)):
            sampling = Sampling(top_p=float(top_p), seed=0)
            expected = (plain.scores(logits[0], sampling, [0], 1) + 99 * ranks).argmax()
            assert drawn(logits, sampling)[0].token == expected


@pytest.mark.parametrize("spread", [0.1, 3])
def test_top_p_rounds_as_it_does_after_a_full_sort(monkeypatch, spread):
    assert_as_defined_at_the_edges(monkeypatch, spread)


def test_the_edges_catch_a_total_that_is_added_in_another_order(monkeypatch):
    monkeypatch.setattr(shortlist, "_ROUNDING", 0)
    with pytest.raises(AssertionError):
        assert_as_defined_at_the_edges(monkeypatch, 0.1)


def peaked():
    logits = np.random.default_rng(0).normal(0, 2, (2, 152_000)).astype(np.float32)
    logits[:, 1000:51_000:1000] += np.linspace(22, 15, 50)
    return logits


@pytest.mark.parametrize("filters", [{"top_k": 20, "top_p": 0.95}, {"top_p": 0.95}, {"min_p": 0.1}])
def test_only_likely_tokens_are_sorted_and_get_noise(monkeypatch, filters):
    sort, gumbel_of, sizes = np.sort, shortlist.gumbel_of, []
    monkeypatch.setattr(np, "sort", lambda a: sizes.append(a.size) or sort(a))
    monkeypatch.setattr(
        shortlist, "gumbel_of", lambda k, t: sizes.append(len(t)) or gumbel_of(k, t)
    )
    assert len(drawn(peaked(), Sampling(0.8, seed=0, **filters))) == 2
    assert 0 < sum(sizes) < 200


def test_a_drafter_has_the_confidences_of_the_whole_row():
    logits, sampling = peaked(), Sampling(1.5, 20, seed=1)
    for at, proposal in enumerate(drawn(logits, sampling, drafting=True), 1):
        leads = np.exp(
            1.5 * plain.noisy(plain.scores(logits[at - 1], sampling, [0], 1), sampling, at)
        )
        listed = {proposal.token: proposal.confidence, **dict(proposal.runners_up)}
        assert len(listed) > 1
        assert listed == pytest.approx({t: leads[t] / leads.sum() for t in listed}, abs=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_reported(value):
    logits = peaked()
    logits[1, 77] = value
    assert isinstance(drawn(logits, Sampling(top_p=0.9, seed=0), True), FloatingPointError)

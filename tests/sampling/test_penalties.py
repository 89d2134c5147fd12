"""Penalties are kept up as the text grows, and equal those of a count made afresh."""

import numpy as np
import pytest

from specrouter.intake.checks import build_request
from specrouter.node import Node
from specrouter.sampling.draws import rows_of
from specrouter.sampling.fused.lines import Table
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from tests import tiny
from tests.sampling import plain

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.15}


@pytest.mark.parametrize("names", [*([name] for name in PENALTIES), [*PENALTIES]], ids=" ".join)
@pytest.mark.parametrize("latest", [-1, 0, 2, 25])
def test_they_equal_a_fresh_count_through_drafts_branches_and_rollbacks(names, latest):
    rng = np.random.default_rng(0)
    penalties = {name: PENALTIES[name] for name in names}
    sampling = Sampling(0, logit_bias={3: 1.5}, repeat_last_n=latest, **penalties)
    tokens, sampler = rng.integers(0, 60, 9).tolist(), Sampler(sampling, 9, frozenset())
    for _ in range(60):
        committed, drafted = len(tokens), rng.integers(0, 5)
        tokens += rng.integers(0, 60, drafted).tolist()
        root = Node(committed + rng.integers(0, drafted + 1), rng.integers(0, 60))
        rows = [*rows_of(tokens, drafted + 1), root, root.then(root.token)]
        logits = rng.normal(0, 2, (len(rows), 60)).astype(np.float32)
        expected = [
            plain.scores(values, sampling, row.text(tokens), 9)
            for values, row in zip(logits, rows, strict=True)
        ]
        np.testing.assert_array_equal(sampler.scores(logits, tokens, rows), expected)
        tokens[committed + rng.integers(0, drafted + 1) :] = [int(rng.integers(0, 60))]
        sampler.commit(tokens)


def test_a_repetition_penalty_below_one_favours_what_has_come():
    logits = np.float32([[2, -2, 0, 2]])
    sampler = Sampler(Sampling(0, repetition_penalty=0.5), 3, frozenset())
    assert sampler.scores(logits, [0, 1, 2], [Node(2, 2)]).tolist() == [[4, -1, 0, 2]]


class Watched(list):
    """Counts the tokens that are read through slices."""

    read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.read += len(found) if isinstance(index, slice) else 0
        return found


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_row_reads_only_the_tokens_that_are_new(on_gpu):
    tokens = Watched([5, 6, 7] * 10_000)
    sampler = Sampler(Sampling(0, **PENALTIES), len(tokens), frozenset())
    for _ in range(500):
        tokens.read, [row] = 0, rows_of(tokens, 1)
        if on_gpu:
            Table(8).describe(0, 1, sampler, tokens, row, 0)
        else:
            sampler.scores(np.zeros((1, 8), np.float32), tokens, [row])
        assert tokens.read == (30_000 if len(tokens) == 30_000 else 2)  # Once for each count.
        tokens.append(4)
        sampler.commit(tokens)


def test_the_engine_and_its_probes_commit_what_the_penalties_have_read(pool, monkeypatch):
    text, lengths = Node.text, []
    monkeypatch.setattr(Node, "text", lambda *a: lengths.append(len(t := text(*a))) or t)
    bench, chain = tiny.Bench(pool), {"chain": ["near", "big"], "lengths": [3]}
    request = build_request(
        pool, [9] * 200, max_tokens=80, ignore_eos=True, seed=0, speculation=chain, **PENALTIES
    )
    bench.add(request)
    [generation] = bench.scheduler.queue
    bench.finish()
    assert max(lengths) == 3
    bench.scheduler.prober.notice(generation.specimen())
    while bench.scheduler.prober.is_due(idle=True):
        bench.scheduler.prober.advance(idle=True)
    assert 3 < max(lengths) <= 16

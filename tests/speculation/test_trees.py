"""Paths of several tokens beside the draft, at the target and at the levels below it."""

from collections import Counter

import numpy as np
import pytest

from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.pool_file import read_pool
from specrouter.node import Node
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.driver import Call
from specrouter.speculation.verdict import judge
from tests import tiny

SETTINGS = {"max_tokens": 150, "seed": 0, "frequency_penalty": 0.3, "ignore_eos": True}


@pytest.fixture
def followed(monkeypatch):
    """Counts the paths that were accepted, by model and length."""
    counts, follow = Counter(), Transcript.follow

    def counted(transcript, model, branch):
        counts[model, 1 + len(branch.stem)] += 1
        follow(transcript, model, branch)

    monkeypatch.setattr(Transcript, "follow", counted)
    return counts


def assert_exact_with_free_rows(pool, chain, **settings):
    bench, settings = tiny.Bench(pool), SETTINGS | {"logprobs": 1} | settings
    bench.profile.latencies["big"] = tiny.latency(300, 4)
    bench.profile.latencies[chain[0]] = tiny.latency(0.2, 0.01)
    off, on = (
        bench.run(build_request(pool, "abc", speculation=choice, **settings))[0]
        for choice in ("off", {"chain": [*chain, "big"]})
    )
    assert (on.token_ids, on.logprobs) == (off.token_ids, off.logprobs)
    bench.assert_no_leak()


@pytest.mark.parametrize(
    ("settings", "length"),
    [({}, 3), ({"guided_regex": "([a-m]{2}[0-9 ])*"}, 2)],
)
def test_paths_of_several_tokens_are_accepted_and_change_nothing(pool, followed, settings, length):
    for seed in range(4):  # Few answers have a long path, and which ones depends on the CPU.
        assert_exact_with_free_rows(pool, ["far"], seed=seed, **settings)
    assert max(accepted for _, accepted in followed) >= length


@pytest.mark.parametrize("middle", ["near", "big-2-layers"])
def test_an_intermediate_takes_branches_too(pool, followed, middle):
    assert_exact_with_free_rows(pool, ["far", middle])
    assert followed[middle, 1]


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3_5"])
def test_a_path_through_torch_gives_the_logits_of_its_text(tmp_path, family):
    pool = tiny.pool_of(tiny.save(tiny.family(family), tmp_path), backend="torch")
    model, cache = pool.models[pool.target], KvCache(pool.kv_owners, pool.pages, pool.local_limits)

    def last_rows(tentative, branches=()):
        transcript = Transcript(cache, range(18), None)
        transcript.extend(tentative)
        assert transcript.reserve([pool.target], 32)
        lent = transcript.target.fork(list(branches))
        call = Call(transcript, pool.target, len(transcript.tokens), 2, branches=tuple(lent))
        logits = model.forward(call.spans())[-2:]
        transcript.release()
        return logits

    path = Node(19, 50), Node(19, 50).then(51)
    np.testing.assert_allclose(last_rows([1, 2, 3], path), last_rows([1, 50, 51]), atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_paths_hold_in_windows_and_recurrent_layers(tmp_path, followed, family):
    folder = tiny.write_pools(tmp_path, tiny.family(family))
    pool = open_pool(read_pool(folder / "tiny.toml"), threads=tiny.THREADS)
    for chain in (["far"], ["far", "big-2-layers"]):
        assert_exact_with_free_rows(pool, chain)
    assert followed["big", 2]


def test_a_drafter_that_is_certain_and_wrong_is_judged():
    certain = Proposal(1, 1.0, runners_up=((2, 1.0),))
    assert judge(("far", "big"), [certain], [Proposal(2, 1.0)]).rescue == (True, 1.0)

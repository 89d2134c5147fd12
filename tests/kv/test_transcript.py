from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter.backends.opening import open_pool
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.pool_file import choose_pool
from specrouter.node import Node
from specrouter.speculation.driver import Call
from tests import tiny


def bring_up(pool, transcript, model):
    end = len(transcript.tokens)
    assert transcript.reserve([model], end)
    logits = pool.models[model].forward(transcript.state(model).spans(end, 1))
    transcript.advance(model, end)
    return logits


@settings(max_examples=40)
@given(seed=st.integers(0, 10**6))
def test_after_any_rollbacks_every_model_equals_a_fresh_computation(pool, seed):
    rng, cache = np.random.default_rng(seed), KvCache(pool.kv_owners, 100, pool.local_limits)
    shared = rng.integers(tiny.VOCABULARY, size=40).tolist()
    transcripts = [Transcript(cache, shared[:length]) for length in (1, 33, 40)]
    for _ in range(40):
        transcript = transcripts[rng.integers(3)]
        transcript.resume()
        transcript.extend(rng.integers(tiny.VOCABULARY, size=rng.integers(1, 12)).tolist())
        for model in pool.models:
            if rng.random() < 0.5:
                bring_up(pool, transcript, model)
        transcript.rollback(int(rng.integers(transcript.committed, len(transcript.tokens) + 1)))
        transcript.extend([int(rng.integers(tiny.VOCABULARY))])
        rng.choice(
            [transcript.commit, transcript.commit, transcript.restart_step, transcript.release]
        )()

    spare = list(range(100, 132))
    for transcript in transcripts:
        tokens = transcript.tokens
        for model in cache.pools:
            logits = bring_up(pool, transcript, model)
            fresh = pool.models[model].forward([tiny.span(tokens, 0, len(tokens), spare, 1)])
            assert np.array_equal(logits, fresh)
        transcript.release()
    for pages in cache.pools.values():
        assert pages.is_whole()
        assert pages.available == 100


def test_a_drafter_made_from_the_target_reads_its_kv_and_leaves_it_alone(pool):
    transcript = Transcript(KvCache(pool.kv_owners, 100, pool.local_limits), range(40))
    bring_up(pool, transcript, "big")
    transcript.extend([7])
    assert transcript.lag("big-int4") == 1
    drafted = bring_up(pool, transcript, "big-2-layers")
    tokens, spare = transcript.tokens, [100, 101, 102]
    for model, logits in (("big-2-layers", drafted), ("big", bring_up(pool, transcript, "big"))):
        assert np.array_equal(
            logits, pool.models[model].forward([tiny.span(tokens, 0, 41, spare, 1)])
        )
    transcript.state("big-int4").rollback(3)
    with pytest.raises(AssertionError, match="overwrite the target's KV"):
        transcript.state("big-int4").spans(41, 1)


def published(cache, tokens, computed, scope=""):
    transcript = Transcript(cache, tokens, scope)
    assert transcript.reserve(["m"], len(transcript.tokens))
    transcript.advance("m", computed)
    transcript.commit()
    transcript.release()


def hit(cache, tokens, scope=""):
    transcript = Transcript(cache, tokens, scope)
    transcript.resume()
    computed = transcript.target.computed
    transcript.release()
    return computed


def test_a_prefix_hit_covers_whole_computed_pages_short_of_the_last_token():
    cache = KvCache({"m": "m"}, 8)
    published(cache, range(70), computed=63)
    assert hit(cache, range(70)) == 48
    assert hit(cache, range(48)) == 32
    assert hit(cache, [*range(20), 0, *range(21, 70)]) == 16
    assert hit(cache, range(70), scope="another key") == 0
    assert hit(cache, range(70), scope=None) == 0


def test_cached_pages_give_way_from_the_end_of_the_oldest_prefix():
    cache = KvCache({"m": "m"}, 6)
    published(cache, range(49), computed=48)
    published(cache, range(100, 149), computed=48)
    assert (hit(cache, range(49)), hit(cache, range(100, 149))) == (32, 48)


def test_a_reservation_takes_every_page_or_none():
    cache = KvCache({"a": "a", "b": "b"}, 2)
    assert Transcript(cache, [1]).reserve(["b"], 17)
    assert not Transcript(cache, [1]).reserve(["a", "b"], 1)
    assert cache.pools["a"].available == 2


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("position", [14, 15, 16, 17])
def test_a_branch_gives_the_logits_and_the_kv_of_the_text_that_it_stands_for(
    folder, backend, position
):
    model = open_pool(choose_pool(None, str(folder / "big"), ()), backend=backend).models["big"]
    same = np.array_equal if backend == "native" else partial(np.allclose, atol=1e-4)
    cache, branch = KvCache({"big": "big"}, 4), Node(position, 99)
    transcript = Transcript(cache, range(14))
    transcript.extend(range(14, 18))
    assert transcript.reserve(["big"], 20)
    wished = [Node(position, 98), branch, Node(position, 97)]
    branches = tuple(transcript.target.fork(wished))
    assert branches == tuple(wished[:2])  # There were no more pages.
    row = model.forward(Call(transcript, "big", 18, branches=branches).spans())[1]
    transcript.advance("big", 18)
    transcript.rollback(position)
    transcript.extend([99])
    transcript.follow("big", branch)
    transcript.extend([5])
    transcript.commit()
    assert transcript.lag("big") == 1
    after = model.forward(transcript.target.spans(position + 2, 1))[0]
    assert same(
        [row, after], model.forward([tiny.span(transcript.tokens, 0, position + 2, [8, 9], 2)])
    )
    transcript.release()
    assert cache.pools["big"].available == 4

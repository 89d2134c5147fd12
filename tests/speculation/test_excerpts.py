"""Drafters that read only the opening of a long text and a window at its end."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.kv.transcript import Transcript
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.names import OPENING
from specrouter.node import Node
from specrouter.profiling import probe
from specrouter.routing import excerpts
from specrouter.routing.agreement import Average
from specrouter.sampling.hints import Hint, with_hints
from specrouter.speculation.hints import Hints
from tests import heads, tiny
from tests.speculation.exactness import assert_identical, samplings, speculations

TEXT = random.Random(0).choices(range(2, tiny.VOCABULARY), k=440)
WORDY = [{"role": "user", "content": "efgh" * 150}]
SPARE = list(range(100, 130))


def answer(bench, chain, prompt=TEXT, lengths=None, **settings):
    settings = {"max_tokens": 40, "temperature": 0, "ignore_eos": True} | settings
    pin = {"chain": chain, "lengths": lengths}
    return bench.run(build_request(bench.pool, prompt, speculation=pin, **settings))[0]


def shortest(self, drafter, context, view, tokens, situation):
    """In place of the planner's choice: an excerpt from 80 tokens on, cut afresh every 32."""
    return excerpts.skipped_for(tokens, 16, context)


def test_an_excerpt_and_its_branches_have_the_logits_of_the_joined_text(pool):
    model, transcript = pool.models["near"], Transcript(tiny.Bench(pool).cache, TEXT[:200])
    transcript.skip("near", 128)
    state, path = transcript.state("near"), [Node(201, 7), Node(202, 8, (7,))]

    def joined(*more):
        tokens = [*TEXT[:OPENING], *TEXT[OPENING + 128 : 200], *more]
        return model.forward([tiny.span(tokens, 0, len(tokens), SPARE, 1)])[0]

    assert transcript.view("near") == (128, 72, 72)
    assert transcript.reserve(["near"], 210)
    transcript.extend([3, 4, 5])
    rows = model.forward(state.spans(203, 1, state.fork(path)))
    assert np.array_equal(rows, [joined(3, 4, 5), joined(3, 7), joined(3, 7, 8)])
    transcript.advance("near", 203)
    transcript.rollback(201)
    transcript.extend([7, 8])
    transcript.follow("near", path[-1])
    transcript.extend([9])
    transcript.commit()
    assert transcript.view("near") == (128, 76, 1)
    assert np.array_equal(model.forward(state.spans(204, 1))[0], joined(3, 7, 8, 9))


def test_a_drafter_computes_as_many_rows_for_any_length_of_prompt(pool):
    first_passes = set()
    for length in (240, 336, 432):
        bench = tiny.Bench(pool)
        bench.profile.latencies["near"] = tiny.latency(10, 3)
        answer(bench, ["near", "big"], TEXT[:length], [3])
        first_passes.add(bench.rows("near")[0])
    assert first_passes == {176}


@settings(max_examples=25)
@given(data=st.data(), pages=st.sampled_from([16, 100]))
def test_the_output_is_the_targets_however_often_excerpts_are_cut(pool, data, pages):
    prompts = st.builds(lambda n, times: TEXT[:n] * times, st.integers(35, 50), st.integers(2, 3))
    batch = data.draw(st.lists(st.tuples(prompts, samplings, speculations()), max_size=3))
    bench, failures = tiny.Bench(pool, pages), []
    recover = bench.scheduler.failures.recover
    bench.scheduler.failures.recover = lambda *each: (failures.append(each[2]), recover(*each))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpts.Excerpts, "choose", shortest)
        assert_identical(pool, batch, bench)
    assert failures == []


def test_a_drafter_with_a_shorter_context_drafts_to_the_end(folder, tmp_path):
    short = tiny.save(tiny.model("gpt2", max_position_embeddings=128), tmp_path / "short")
    bench = tiny.Bench(tiny.pool_of(folder / "big", short))
    output = answer(bench, ["short", "big"], TEXT[:200], [3], max_tokens=200)
    assert output.metrics.chains.keys() == {("short", "big")}
    assert output.token_ids == answer(bench, ["big"], TEXT[:200], max_tokens=200).token_ids


def test_drafters_of_other_tokenizers_windows_and_recurrence_read_excerpts(tmp_path, monkeypatch):
    monkeypatch.setattr(excerpts.Excerpts, "choose", shortest)
    pool = tiny.pool_of(*tiny.write_foreign_pool(tmp_path))
    prompt = [{"role": "user", "content": "abcd bb xy " * 30}]
    expected = answer(tiny.Bench(pool), ["big"], prompt, max_tokens=90).token_ids
    for drafter in pool.bridges:
        bench = tiny.Bench(pool)
        output = answer(bench, [drafter, "big"], prompt, [3], max_tokens=90)
        assert output.token_ids == expected
        assert output.metrics.chains.keys() == {(drafter, "big")}
        assert max(bench.rows(drafter)) < 160
        bench.assert_no_leak()


@pytest.fixture(scope="module")
def wordy_pool(tmp_path_factory):
    """Its drafter takes two tokens for each of the target's in WORDY, and has a short context."""
    big, plain, *_ = tiny.write_foreign_pool(tmp_path_factory.mktemp("wordy"))
    tiny.model(seed=1, vocab_size=264, max_position_embeddings=384).save_pretrained(plain)
    return tiny.pool_of(big, plain)


def test_an_excerpt_fits_the_context_in_the_drafters_own_tokens(wordy_pool):
    bench = tiny.Bench(wordy_pool)
    bench.profile.excerpt_losses["plain"] = Average(0.3, 1000)
    output = answer(bench, ["plain", "big"], WORDY, [3], max_tokens=100)
    # One step may pass before it is known how long the drafter's text is.
    assert output.metrics.chains["big",] <= 1


@pytest.mark.parametrize(("kind", "name"), [("mtp", "mtp"), ("eagle3", "head")])
def test_a_head_reads_the_hidden_states_of_its_excerpt(tmp_path, monkeypatch, kind, name):
    made = heads.KINDS[kind](tmp_path)
    drafters = (ModelSpec("head", str(made.head)),) if made.head else ()
    pool = open_pool(PoolSpec("pool", ModelSpec("big", str(made.target)), drafters))
    bench, executor, read = tiny.Bench(pool), pool.models[name].executor, []
    monkeypatch.setattr(excerpts.Excerpts, "choose", shortest)
    states = executor.states.read
    monkeypatch.setattr(executor.states, "read", lambda slots: read.append(slots) or states(slots))
    output = answer(bench, [name, "big"], TEXT[:200], [3])
    assert output.token_ids == answer(tiny.Bench(pool), ["big"], TEXT[:200]).token_ids
    # The target's pages were taken in order, so a slot is a position. A row reads the one before.
    assert read[0] == [0, *range(OPENING), *range(OPENING + 128, 199)]


def test_the_lookup_hints_at_what_followed_in_the_skipped_part(pool):
    transcript = Transcript(tiny.Bench(pool).cache, [*range(200), *range(60, 70)])
    rows = [Node(209, 69), Node(209, 190), Node(211, 101, (99, 100))]
    assert Hints(transcript).after("near", rows) == ()
    transcript.skip("near", 96)
    surer, other = Hints(transcript).after("near", rows)
    assert (surer[:2], other[:2]) == ((0, 70), (2, 102))
    assert other.log_odds < 0 < surer.log_odds


def test_a_hint_adds_its_odds_to_one_token_of_one_row():
    chances = np.array([[0.5, 0.3, 0.2]] * 2, np.float32)
    hinted = with_hints(np.log(chances), [Hint(1, 2, np.log(3))])
    np.testing.assert_allclose(np.exp(hinted), [[0.5, 0.3, 0.2], [0.5, 0.3, 1.7]], rtol=1e-6)


def test_a_drafter_copies_from_what_it_does_not_read(pool, monkeypatch):
    passage = "the quick brown fox jumps over the lazy dog"
    prompt = [*TEXT[:60], *pool.tokenizer.encode(passage), *TEXT[60:300]]
    prompt += pool.tokenizer.encode(passage[:12])
    copied, target = iter(pool.tokenizer.encode(passage[12:])), pool.models["big"].executor
    text, forward = [*prompt, *copied], target.forward

    def copying(spans):
        logits = forward(spans)
        wanted = [p for span in spans for p in span.positions[len(span.positions) - span.wanted :]]
        for row, position in enumerate(wanted):
            logits[row, text[position + 1]] = 1e3
        return logits

    monkeypatch.setattr(target, "forward", copying)
    monkeypatch.setattr(excerpts.Excerpts, "choose", shortest)
    output = answer(tiny.Bench(pool), ["far", "big"], prompt, [4], max_tokens=31)
    assert pool.tokenizer.decode(output.token_ids) == passage[12:]
    assert output.metrics.report()["acceptance_histogram"] == [0, 0, 0, 0, 6]


def test_a_probe_learns_what_an_excerpt_loses(pool):
    bench = tiny.Bench(pool)
    bench.profile.excerpt_losses["twin"] = Average(0, 0)
    bench.run(build_request(pool, TEXT, max_tokens=40, temperature=0, ignore_eos=True))
    prober = bench.scheduler.prober
    prober.earn(1e6)
    while prober.is_due(idle=True):
        prober.advance(idle=True)
    # The target's twin is always right on the whole text, and these models need all of theirs.
    assert bench.profile.excerpt_loss("twin").value > 0.2
    bench.assert_no_leak()


def test_a_probe_keeps_to_its_tokens_while_the_answer_goes_on(pool, monkeypatch):
    bench, compared = tiny.Bench(pool), []
    prober = bench.scheduler.prober
    monkeypatch.setattr(probe, "_offers", lambda *each: compared.append(len(each[-1])) or {})
    bench.add(build_request(pool, TEXT[:400], max_tokens=100, temperature=0, ignore_eos=True))
    [generation] = bench.scheduler.queue
    while generation.produced < 40:
        bench.scheduler.run_round()
    while bench.scheduler.queue or not compared:
        prober.earn(1e6)
        bench.scheduler.run_round() if bench.scheduler.queue else prober.advance(idle=True)
    assert compared == [32]


def test_a_drafter_whose_text_proves_too_long_leaves_a_probe_to_the_others(wordy_pool):
    bench = tiny.Bench(wordy_pool)
    prompt = [{"role": "user", "content": "efgh" * 110}]
    bench.run(build_request(wordy_pool, prompt, max_tokens=40, temperature=0, ignore_eos=True))
    bench.profile.pairs.clear()
    prober = bench.scheduler.prober
    prober.earn(1e6)
    while prober.is_due(idle=True):
        prober.advance(idle=True)
    assert ("ngram", "big", 0) in bench.profile.pairs
    bench.assert_no_leak()

"""Windows and recurrent states: rolled back, shared and bounded, with no token changed."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter.backends.opening import open_pool
from specrouter.engine.policy import Policy, parse_speculation
from specrouter.intake.checks import build_request
from specrouter.kv.states.recurrence import Recurrence
from specrouter.models.pool_file import read_pool
from specrouter.profiling.specimen import Specimen
from specrouter.profiling.survey import survey
from tests import tiny
from tests.speculation.exactness import DRAFTERS, assert_identical, batches

PROMPT = np.random.default_rng(1).integers(2, tiny.VOCABULARY, size=700).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}


def pool_of(folder, name, **options):
    big = tiny.family(name, max_position_embeddings=1024)
    tiny.write_pools(folder, big)
    return open_pool(read_pool(folder / "tiny.toml"), **options)


@pytest.fixture(scope="module", params=["qwen3_5_moe", "nemotron_h", "lfm2", "gemma4", "mistral"])
def pool(request, tmp_path_factory):
    pool = pool_of(tmp_path_factory.mktemp("near"), request.param)
    assert pool.local_limits.keys() == {"big", "near", "far", "twin"}
    return pool


def plainly(pool, prompt, count):
    """Greedy tokens, from passes that keep every position and never move a state."""
    model, tokens = pool.models["big"], list(prompt)
    pages, done = list(range(448, 512)), 0  # Beyond any that these tests' requests take.
    while len(tokens) < len(prompt) + count:
        logits = model.forward([tiny.span(tokens, done, len(tokens), pages, 1)])
        done = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def run(bench, prompt, count=1, **settings):
    """The answer, and the rows that the target computed for it."""
    before = sum(bench.rows("big"))
    settings = {"max_tokens": count, "speculation": "off", **GREEDY, **settings}
    [output] = bench.run(build_request(bench.pool, prompt, **settings))
    return output.token_ids, sum(bench.rows("big")) - before


@pytest.mark.parametrize("chain", [[], ["big-int4"], ["far"], ["ngram", *DRAFTERS]])
def test_a_long_answer_is_that_of_passes_that_keep_everything(pool, chain):
    bench = tiny.Bench(pool, max_requests=1)
    tokens, _ = run(bench, PROMPT, 150, speculation={"chain": [*chain, "big"]})
    assert tokens == plainly(pool, PROMPT, 150)
    bench.assert_no_leak()


@settings(max_examples=40)
@given(batch=batches, pages=st.sampled_from([7, 10, 100]), max_requests=st.sampled_from([1, 2, 8]))
def test_output_is_the_targets_for_any_chain_batch_and_sampling(pool, batch, pages, max_requests):
    assert_identical(pool, batch, tiny.Bench(pool, pages, max_requests))


@pytest.mark.parametrize("seed", range(3))
def test_output_survives_preemption_prefix_hits_and_the_longest_drafts(pool, seed):
    rng, bench = random.Random(seed), tiny.Bench(pool, pages=50, max_requests=3)
    sampling = {"max_tokens": 200, "temperature": 0.5, "ignore_eos": True}
    batch = [
        (
            PROMPT[: rng.choice([5, 90, 130, 330])] + PROMPT[-rng.randint(1, 60) :],
            sampling | {"seed": i},
            None,
        )
        for i in range(8)
    ]

    def repin():
        chain = [name for name in ["ngram", *DRAFTERS] if rng.random() < 0.35] + ["big"]
        lengths = [rng.choice([1, 3, 32]) for _ in chain[1:]]
        pinned = {"chain": chain, "lengths": lengths} if rng.random() < 0.7 else {"chain": chain}
        bench.scheduler.policy = Policy(parse_speculation(pinned, pool))

    assert_identical(pool, batch, bench, repin)
    assert bench.scheduler.queue.preemptions > 0


def test_runners_up_are_followed(pool):
    def answers(branches):
        settings = {"max_tokens": 200, "ignore_eos": True, "speculation": {"chain": ["far", "big"]}}
        requests = (build_request(pool, PROMPT[:40], seed=seed, **settings) for seed in range(2))
        outputs = [tiny.Bench(pool, branches=branches).run(request)[0] for request in requests]
        return [o.token_ids for o in outputs], sum(o.metrics.chains.total() for o in outputs)

    (plain, plain_steps), (branching, steps) = answers(False), answers(True)
    assert branching == plain
    assert steps < plain_steps


@pytest.mark.parametrize("kept", ["the answer", "the prompt but for its opening"])
def test_the_next_turn_does_not_compute_its_history_again(pool, kept):
    bench = tiny.Bench(pool, max_requests=2)
    answer, _ = run(bench, PROMPT[:402], 100, speculation={"chain": ["big-int4", "big"]})
    history = PROMPT[:402] + answer if kept == "the answer" else PROMPT[:398]
    tokens, rows = run(bench, history + PROMPT[-20:], 5)
    assert tokens == plainly(pool, history + PROMPT[-20:], 5)
    assert rows <= 32 + 20 + 4


def test_a_common_beginning_is_shared_from_its_third_use_at_the_latest(pool):
    bench = tiny.Bench(pool, max_requests=4)
    for start in (400, 500, 600):
        prompt = PROMPT[:200] + PROMPT[start : start + 100]
        tokens, rows = run(bench, prompt, 3)
        assert tokens == plainly(pool, prompt, 3)
    assert rows == 300 - 192 + 2
    assert run(bench, prompt, 3, scope="another key")[1] == 302


def test_the_second_chat_with_a_system_text_does_not_compute_it_again(pool):
    bench, system = tiny.Bench(pool, max_requests=4), "Be brief. " * 30
    for question in ("Who " * 30, "Why " * 30):
        chat = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        prompt = pool.tokenizer.encode_chat(chat)
        tokens, rows = run(bench, prompt, 3)
        assert tokens == plainly(pool, prompt, 3)
    assert rows <= len(prompt) - len(system) + 2


def test_the_second_prompt_with_a_long_beginning_computes_at_most_an_interval_of_it(pool):
    bench = tiny.Bench(pool, max_requests=4)
    for start in (0, 100):
        prompt = PROMPT[:600] + PROMPT[start : start + 100]
        tokens, rows = run(bench, prompt, 3)
        assert tokens == plainly(pool, prompt, 3)
    assert rows <= 700 - 512 + 2


def test_choices_compute_their_prompt_once(pool):
    bench = tiny.Bench(pool, max_requests=8)
    requests = [build_request(pool, PROMPT, max_tokens=1, speculation="off") for _ in range(6)]
    bench.run(*requests)
    assert sum(bench.rows("big")) <= 700 + 5 * 24


def test_a_request_holds_a_bounded_part_of_the_local_memory(pool):
    bench, most = tiny.Bench(pool, max_requests=8), np.zeros(2, int)
    local = bench.cache.local["big"]
    bench.add(
        build_request(
            pool,
            PROMPT,
            max_tokens=200,
            speculation={"chain": ["big-int4", "big"], "lengths": [4]},
            **GREEDY,
        )
    )
    while bench.scheduler.queue:
        bench.scheduler.run_round()
        most = np.maximum(
            most, [each.size - each.available for each in (local.pages, local.states)]
        )
    assert 0 < most[0] <= 2
    assert most[1] == (not local.limits.window)


def test_a_pass_that_fails_after_moving_a_state_is_run_again_unspoilt(pool, monkeypatch):
    model, bench = pool.models["big"], tiny.Bench(pool)
    forward = model.forward

    def fails_in_company(spans):
        logits = forward(spans)
        if len(spans) > 1:
            raise MemoryError
        return logits

    monkeypatch.setattr(model, "forward", fails_in_company)
    prompts = [PROMPT[:70], PROMPT[100:150]]
    requests = [build_request(pool, p, max_tokens=60, speculation="off", **GREEDY) for p in prompts]
    assert [o.token_ids for o in bench.run(*requests)] == [plainly(pool, p, 60) for p in prompts]


def test_a_survey_compares_a_long_answer(pool):
    request = build_request(pool, PROMPT[:300], **GREEDY)
    specimen = Specimen(PROMPT, 300, request.sampling, request.end_tokens, 0, "")
    profile = survey(pool, lambda *_: [specimen], lambda: None)
    assert profile.pairs["twin", "big", 0].acceptance.value > 0.95


def test_the_comparison_catches_a_state_that_takes_in_a_draft(tmp_path, monkeypatch):
    pool, prepare = pool_of(tmp_path, "qwen3_5"), Recurrence.prepare

    def too_soon(self, end, final):
        local = prepare(self, end, final)
        return local._replace(until=end) if local.into >= 0 else local

    monkeypatch.setattr(Recurrence, "prepare", too_soon)
    tokens, _ = run(tiny.Bench(pool), PROMPT[:30], 60, speculation={"chain": ["far", "big"]})
    assert tokens != plainly(pool, PROMPT[:30], 60)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_on_torch_a_long_answer_and_its_next_turn_are_those_of_plain_passes(tmp_path, name):
    pool = pool_of(tmp_path, name, backend="torch")
    bench, chain = tiny.Bench(pool, max_requests=2), {"chain": ["far", "near", "big"]}
    answer, _ = run(bench, PROMPT[:400], 40, speculation=chain)
    assert answer == plainly(pool, PROMPT[:400], 40)
    tokens, rows = run(bench, PROMPT[:400] + answer + [5], 3)
    assert (tokens, rows < 40) == (plainly(pool, PROMPT[:400] + answer + [5], 3), True)
    bench.assert_no_leak()


@pytest.mark.parametrize("name", tiny.NATIVE_FAMILIES)
def test_each_family_drafts_for_itself_and_changes_no_token(tmp_path, name):
    pool = tiny.pool_of(tiny.save(tiny.family(name), tmp_path / "big"))
    assert (pool.promise, list(pool.models)) == ("bitwise", ["big-int4", "big"])
    settings = {"max_tokens": 80, "seed": 1, "ignore_eos": True}
    off, on = (
        tiny.Bench(pool).run(build_request(pool, PROMPT[:30], speculation=choice, **settings))[0]
        for choice in ("off", {"chain": ["ngram", "big-int4", "big"]})
    )
    assert on.token_ids == off.token_ids
    assert on.metrics.rejections > 0
    assert on.metrics.report()["num_accepted_draft_tokens"] > 0

from dataclasses import replace

import numpy as np
import pytest

from specrouter import EngineError
from specrouter.backends.opening import open_pool
from specrouter.engine.policy import Policy, parse_speculation
from specrouter.engine.reports import chain_report
from specrouter.intake.checks import build_request
from specrouter.models.pool_file import choose_pool
from specrouter.routing.agreement import Agreement, Average
from tests import tiny

NEAR = {"chain": ["near", "big"], "lengths": [4]}
LONG = np.random.default_rng(0).integers(2, 258, 400).tolist()


def ask(pool, prompt="abc", **settings):
    defaults = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    return build_request(pool, prompt, **defaults | settings)


def alone(pool, prompt="abc", **settings):
    return tiny.Bench(pool).run(ask(pool, prompt, **settings | {"speculation": "off"}))[0]


def test_requests_with_different_chains_share_one_target_pass_with_no_padding(pool):
    bench = tiny.Bench(pool)
    far = {"chain": ["far", "near", "big"], "lengths": [2, 2]}
    bench.add(*(ask(pool, speculation=choice) for choice in (NEAR, "off", far)))
    bench.scheduler.run_round()
    bench.scheduler.run_round()
    assert bench.rows("big") == [3 * 3, 5 + 1 + 3]


def test_the_first_token_waits_for_no_drafter(pool):
    bench, request = tiny.Bench(pool), ask(pool, LONG, speculation=NEAR)
    bench.add(request)
    while not bench.heard[request]:
        bench.scheduler.run_round()
    assert {name for name, _ in bench.passes} == {"big"}


def test_a_stream_gets_a_token_every_round_while_a_long_prompt_and_its_drafter_catch_up(pool):
    bench, stream = tiny.Bench(pool), ask(pool, max_tokens=200, speculation="off")
    bench.profile.latencies["near"] = tiny.latency(5, 5)
    late = ask(pool, LONG, speculation=NEAR)
    bench.add(stream)
    bench.scheduler.run_round()
    bench.add(late)
    for count in range(2, 30):
        bench.scheduler.run_round()
        assert len(bench.heard[stream]) == count
    assert max(bench.rows("big")) <= 250 / 8 + 1
    assert 30 < max(bench.rows("near")) <= 64  # The budget's rows, or the usual lag.
    bench.finish()
    assert bench.output(late).token_ids == alone(pool, LONG).token_ids
    assert bench.output(late).metrics.chains.keys() == {("big",), ("near", "big")}


def test_the_prefix_cache_serves_every_model(pool):
    bench = tiny.Bench(pool)
    [first] = bench.run(ask(pool, LONG[:100], speculation=NEAR))
    bench.passes.clear()
    [second] = bench.run(ask(pool, LONG[:100], speculation=NEAR))
    assert (bench.rows("big")[0], bench.rows("near")[0]) == (100 - 96, 101 - 96)
    assert second.token_ids == first.token_ids
    bench.passes.clear()
    bench.run(ask(pool, LONG[:100], speculation=NEAR, scope="another key"))
    assert bench.rows("big")[0] == 100


def test_no_more_run_than_allowed_and_a_cancelled_request_frees_its_place(pool):
    bench = tiny.Bench(pool, max_running=2)
    requests = [ask(pool, speculation=NEAR) for _ in range(4)]
    bench.add(*requests)
    bench.scheduler.run_round()
    bench.scheduler.cancel({requests[0], requests[2]})
    bench.finish()
    assert [len(bench.output(request).token_ids) for request in requests[1::2]] == [40, 40]
    assert [len(bench.heard[request]) for request in requests[::2]] == [1, 0]
    bench.assert_no_leak()


@pytest.mark.parametrize("cut", range(3, 12))
def test_a_stop_inside_an_accepted_block_ends_the_answer_there(pool, cut):
    tokens = alone(pool).token_ids
    twin = {"chain": ["twin", "big"], "lengths": [8]}
    stopped, limited = tiny.Bench(pool).run(
        ask(pool, speculation=twin, stop_token_ids=[tokens[cut]]),
        ask(pool, speculation=twin, max_tokens=cut),
    )
    assert (stopped.token_ids, stopped.finish_reason) == (
        tokens[: tokens.index(tokens[cut]) + 1],
        "stop",
    )
    assert (limited.token_ids, limited.finish_reason) == (tokens[:cut], "length")


def test_an_answer_can_fill_the_context_and_all_the_pages(folder):
    pool = open_pool(
        choose_pool(None, str(folder / "big"), [str(folder / "near")]), max_model_len=64
    )
    outputs = tiny.Bench(pool, pages=4).run(
        *(ask(pool, max_tokens=None, speculation=NEAR) for _ in "ab")
    )
    assert [len(output.token_ids) for output in outputs] == [61, 61]


def test_a_drafter_with_a_shorter_context_drops_out(folder, tmp_path):
    short = tiny.save(tiny.model(max_position_embeddings=60), tmp_path / "short")
    pool = open_pool(choose_pool(None, str(folder / "big"), [str(short)]))
    request = ask(pool, max_tokens=100, speculation={"chain": ["short", "big"], "lengths": [3]})
    [output] = tiny.Bench(pool).run(request)
    assert output.token_ids == alone(pool, max_tokens=100).token_ids
    assert output.metrics.chains.keys() == {("short", "big"), ("big",)}


def break_after(monkeypatch, model, calls, fault):
    forward, count = model.executor.forward, iter(range(10**6))

    def broken(spans):
        logits = forward(spans)
        return fault(spans, logits) if next(count) >= calls else logits

    monkeypatch.setattr(model.executor, "forward", broken)


@pytest.mark.parametrize(
    "fault", [lambda _, logits: logits * np.nan, lambda *_: 1 / 0], ids=["nan", "raises"]
)
@pytest.mark.parametrize("drafter", ["big-int4", "near"])
@pytest.mark.parametrize("calls", [0, 1, 4])
def test_a_drafter_that_fails_drops_out_and_the_request_goes_on(
    pool, monkeypatch, caplog, fault, drafter, calls
):
    expected = alone(pool)
    break_after(monkeypatch, pool.models[drafter], calls, fault)
    bench, chain = tiny.Bench(pool), {"chain": ["big-int4", "near", "big"], "lengths": [2, 5]}
    for _ in range(5):
        [output] = bench.run(ask(pool, speculation=chain))
        assert output.token_ids == expected.token_ids
    assert list(output.metrics.chains) == [
        tuple(name for name in chain["chain"] if name != drafter)
    ]
    assert caplog.text.count(f"{drafter} drops out") == 3  # Then it is no longer tried.
    bench.assert_no_leak()


def test_a_request_that_breaks_the_target_fails_alone(pool, monkeypatch):
    expected = alone(pool)
    poisoned = [200, 201, 202]
    break_after(
        monkeypatch,
        pool.models["big"],
        0,
        lambda spans, logits: logits[:: all(s.tokens != poisoned for s in spans)],
    )
    bench, good, bad = tiny.Bench(pool), ask(pool), ask(pool, poisoned)
    bench.add(bad, good)
    bench.finish()
    assert bench.output(good).token_ids == expected.token_ids
    with pytest.raises(EngineError, match="generation failed"):
        bench.output(bad)
    bench.assert_no_leak()


def test_the_operators_off_wins_then_the_request_then_the_pin(pool):
    bench = tiny.Bench(pool)

    def chains(pin, asked):
        bench.scheduler.policy = Policy(parse_speculation(pin, pool))
        return set(bench.run(ask(pool, speculation=asked))[0].metrics.chains)

    far = {"chain": ["far", "big"]}
    assert chains("off", NEAR) == {("big",)}
    assert chains(far, NEAR) == {("near", "big")}
    assert chains(far, None) == {("far", "big")}


def test_live_traffic_measures_acceptance_and_divergence_at_its_temperature(pool):
    bench = tiny.Bench(pool)
    for drafter in ("far", "twin"):
        bench.run(
            ask(
                pool,
                max_tokens=300,
                temperature=0.9,
                seed=0,
                speculation={"chain": [drafter, "big"]},
            )
        )
    far, twin = (bench.profile.pairs[name, "big", 0.8] for name in ("far", "twin"))
    assert twin.kl.weight > 0
    assert (twin.total_variation.value, twin.kl.value) == pytest.approx((0, 0), abs=1e-6)
    assert twin.acceptance.value > 0.98
    assert far.kl.value > 0.02
    assert far.acceptance.value == pytest.approx(1 - far.total_variation.value, abs=0.15)


@pytest.mark.parametrize("idle", [True, False])
def test_probing_finds_a_drafter_that_the_profile_had_written_off(pool, idle):
    bench = tiny.Bench(pool)
    for name in list(pool.models)[:-1]:
        bench.profile.pairs[name, "big", 0.0] = Agreement(Average(0, 400))
    assert "big" in chain_report(bench.scheduler)["active"]["chain"][:2]
    for start in range(2, 16 if idle else 60):
        [output] = bench.run(ask(pool, LONG[start : start + 9], max_tokens=60))
        while idle and bench.scheduler.prober.is_due(idle):
            bench.scheduler.prober.advance(idle)
    assert output.metrics.report()["mean_acceptance_length"] > 2
    assert bench.scheduler.prober.spent_ms < 0.012 * bench.profile.observed_ms
    bench.assert_no_leak()


def test_a_right_prediction_is_accepted_in_long_blocks(pool):
    letters = dict.fromkeys(pool.tokenizer.encode("abcdefghijklmnopqrstuvwxyz"), 30.0)
    settings = {"max_tokens": 120, "temperature": 1.5, "seed": 0, "logit_bias": letters}
    expected = alone(pool, **settings)
    guess = expected.text[:50] + "0123" + expected.text[56:]
    chain = {"chain": ["prediction", "big"], "lengths": [15]}
    for speculation in (chain, "auto"):
        [output] = tiny.Bench(pool).run(
            ask(pool, prediction=guess, speculation=speculation, **settings)
        )
        assert output.text == expected.text
        assert output.metrics.prediction_accepted > 85
        assert output.metrics.prediction_rejected > 0
        assert output.metrics.chains.total() < 25


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_choices_of_one_prompt_share_its_kv(pool, prefix_cache):
    bench = tiny.Bench(pool, prefix_cache=prefix_cache)
    chain = {"chain": ["near", "big"], "lengths": [2]}
    request = build_request(
        pool, list(range(200)), max_tokens=6, ignore_eos=True, speculation=chain
    )
    outputs = bench.run(*(replace(request, choice=i, family="f") for i in range(4)))
    assert len({tuple(output.token_ids) for output in outputs}) == 4
    assert sum(bench.rows("big")) < 300 and sum(bench.rows("near")) < 300
    bench.assert_no_leak()


def test_scoring_a_prompt_holds_few_rows_of_logits_at_once(pool, monkeypatch):
    executor, wanted = pool.models["big"].executor, []
    forward = executor.forward
    monkeypatch.setattr(
        executor, "forward", lambda s: wanted.append(sum(x.wanted for x in s)) or forward(s)
    )
    bench = tiny.Bench(pool)
    bench.profile.latencies["big"] = tiny.latency(100, 0.01)
    outputs = bench.run(
        *(build_request(pool, [n] * 500, max_tokens=0, prompt_logprobs=1) for n in (5, 6))
    )
    assert [len(output.prompt_logprobs) for output in outputs] == [499, 499]
    assert max(wanted) == 128


def test_one_bad_round_does_not_ban_a_drafter(pool, monkeypatch):
    bench, chain = tiny.Bench(pool), {"chain": ["near", "big"]}
    with monkeypatch.context() as patch:
        patch.setattr(pool.models["near"].executor, "forward", lambda _: 1 / 0)
        bench.run(
            *(
                build_request(pool, "ab", max_tokens=5, ignore_eos=True, speculation=chain)
                for _ in range(4)
            )
        )
    assert bench.run(ask(pool, speculation=chain))[0].metrics.drafted


def test_requests_that_fill_their_context_all_end_when_pages_are_scarce(folder):
    pool = tiny.pool_of(folder / "big", folder / "near", max_model_len=192)
    rng = np.random.default_rng(0)
    for lengths in ([12, 36, 26, 17], *rng.integers(1, 60, (8, 4)).tolist()):
        bench, prompts = tiny.Bench(pool, pages=12), [LONG[n : 2 * n] for n in lengths]
        outputs = bench.run(*(ask(pool, prompt, max_tokens=None) for prompt in prompts))
        assert [len(output.token_ids) for output in outputs] == [192 - n for n in lengths]
        bench.assert_no_leak()


def test_speculation_shrinks_rather_than_take_anothers_pages(pool):
    bench, greedy = tiny.Bench(pool, pages=6), {"chain": ["twin", "big"], "lengths": [32]}
    late = [ask(pool, LONG[:20], speculation=greedy, max_tokens=44)]
    late += [ask(pool, LONG[n : n + 3], max_tokens=2, speculation="off") for n in (1, 2, 3, 4)]
    first, *_ = bench.run(*late)
    assert bench.scheduler.queue.preemptions == 0
    assert len(bench.heard[late[0]][1].token_ids) == 32 - 21 + 1  # Up to the end of its own page.
    assert first.token_ids == alone(pool, LONG[:20], max_tokens=44).token_ids


@pytest.mark.parametrize("heavy", ["prompts", "choices", "another key"])
def test_a_short_request_does_not_wait_behind_heavy_ones(pool, heavy):
    bench = tiny.Bench(pool, max_running=8)
    bench.profile.latencies["big"] = tiny.latency(100, 50)
    long = ask(pool, max_tokens=400, speculation="off")
    if heavy == "prompts":
        bench.add(*(ask(pool, LONG[n:]) for n in range(4)))
    elif heavy == "choices":
        bench.add(*(replace(long, choice=i, family="f") for i in range(200)))
    else:
        bench.add(*(replace(long, client="other", scope=str(n)) for n in range(20)))
    bench.scheduler.run_round()
    bench.add(short := ask(pool, "xyz", max_tokens=3, speculation="off"))
    for _ in range(4):
        bench.scheduler.run_round()
    assert bench.output(short).finish_reason == "length"


def test_with_one_place_requests_take_turns_choice_by_choice(pool):
    bench, many = tiny.Bench(pool, max_running=1), ask(pool, max_tokens=2, speculation="off")
    bench.add(*(replace(many, choice=i, family="f") for i in range(50)), one := replace(many))
    for _ in range(4):
        bench.scheduler.run_round()
    assert bench.output(one).finish_reason == "length"


def test_the_prediction_for_auto_follows_its_confidences_and_branches(folder):
    pool = tiny.pool_of(folder / "big", folder / "far")
    bench = tiny.Bench(pool, archive=False)
    timed = bench.scheduler.meter.timed

    def on_time(calls, _):
        rows = sum(len(span.tokens) for _, spans in calls for span in spans)
        timed(calls, float(bench.profile.pass_ms(calls[0][0].model, rows)))

    bench.scheduler.meter.timed = on_time
    for seed in range(8):
        bench.run(build_request(pool, "abc", max_tokens=300, seed=seed, ignore_eos=True))
    report = chain_report(bench.scheduler)
    observed = report["active"]["observed_ms_per_token"]
    assert report["active"]["predicted_ms_per_token"] == pytest.approx(observed, rel=0.1)
    assert report["candidates"][0]["predicted_ms_per_token"] > 1.1 * observed


def test_the_first_of_a_burst_does_not_speculate_while_the_others_wait(pool):
    bench = tiny.Bench(pool)
    bench.add(ask(pool))
    bench.scheduler.run_round()
    bench.add(*(ask(pool, LONG[i : i + 60]) for i in range(15)))
    for _ in range(3):
        bench.scheduler.run_round()
    assert {name for name, _ in bench.passes} == {"big"}

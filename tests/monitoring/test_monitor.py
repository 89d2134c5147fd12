"""Zones, drift, the guard and the audit, on a scheduler whose clock is its profile."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from specrouter import RequestError
from specrouter.engine.control import EngineControl
from specrouter.intake.checks import build_request
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.rollout import Trace, compare
from specrouter.monitoring.settings import Settings
from tests import tiny


@pytest.fixture(scope="module")
def pair(folder):
    """While `hard` is set, the text is such that the drafter is no use."""
    pool = tiny.pool_of(folder / "big", folder / "near")
    executor, forward = pool.models["near"].executor, pool.models["near"].executor.forward
    pool.hard = False
    executor.forward = lambda spans: np.roll(forward(spans), pool.hard, axis=1)
    return pool


class Watched(tiny.Bench):
    def __init__(self, pool, **settings):
        super().__init__(pool)
        pool.hard = False
        self.saved = []
        self.monitor = Monitor(
            EngineControl(self.scheduler), Settings(**settings), self.saved.append
        )
        timed = self.scheduler.meter.timed

        def by_profile(calls, _):
            rows = sum(len(span.tokens) for _, spans in calls for span in spans)
            timed(calls, float(self.profile.pass_ms(calls[0][0].model, rows)))

        self.scheduler.meter.timed = by_profile
        self.seed = 0

    def traffic(self, answers, at_once=1, **settings):
        for _ in range(answers):
            self.seed += at_once
            settings = {"max_tokens": 100, "ignore_eos": True} | settings
            seeds = range(self.seed, self.seed + at_once)
            self.run(*(build_request(self.pool, "abc", seed=s, **settings) for s in seeds))
        return self.monitor.slo()


def test_a_shift_in_traffic_raises_drift_and_changes_the_zone_and_steady_traffic_does_not(pair):
    bench = Watched(pair)
    assert bench.traffic(1)["zone"] == "unknown"
    bench.traffic(6)
    for _ in range(10):
        report = bench.traffic(2)
        assert (report["zone"], report["drift"]) == ("green", [])
    assert report["acceptance"] == report["acceptance_by_context"]["<256"] > 0.7
    pair.hard = True
    report = bench.traffic(30)
    assert report["zone"] == "red"
    assert [(d["drafter"], d["verifier"]) for d in report["drift"]] == [("near", "big")]


def test_thresholds_set_the_zone(pair):
    bench = Watched(pair)
    report = bench.traffic(8)
    for changes, zone in (
        ({"green_acceptance": 1}, "yellow"),
        ({"red_acceptance": 1}, "red"),
        ({"red_acceptance": 0, "green_acceptance": 0, "green_speedup": 99}, "yellow"),
        ({"red_speedup": report["speedup"]}, "red"),
    ):
        bench.monitor.change(**changes)
        assert bench.monitor.slo()["zone"] == zone


def test_speculation_that_is_off_on_purpose_is_standby(pair):
    assert Watched(pair, share=0).traffic(1)["zone"] == "standby"
    assert Watched(pair).traffic(2, speculation="off")["zone"] == "standby"
    report = Watched(pair, guard=True).traffic(1, at_once=32)
    assert (report["zone"], report["reason"]) == (
        "standby",
        "the batch is too full for speculation to pay",
    )


def test_the_guard_goes_back_to_nothing_on_red_and_only_then(pair):
    bench = Watched(pair, guard=True)
    bench.traffic(10)
    assert not bench.saved
    pair.hard = True
    assert bench.traffic(20)["zone"] == "standby"
    assert bench.saved == [{"share": 0, "guard_reason": bench.monitor.rollout()[0]["guard_reason"]}]
    assert bench.monitor.rollout()[0]["guard_tripped"]
    bench.monitor.change(share=0.5)
    assert not bench.monitor.rollout()[0]["guard_tripped"]


# Bursts of requests: how many at once, the longest answer, and what they ask for themselves.
BURSTS = st.lists(
    st.tuples(
        st.sampled_from([1, 2, 3, 6, 16]),
        st.integers(10, 40),
        st.sampled_from([None, None, None, "auto", "off", {"chain": ["ngram", "big"]}]),
    ),
    min_size=2,
    max_size=4,
)
PINS = st.sampled_from(["auto", "auto", {"chain": ["near", "big"], "lengths": [6]}])


def send(bench, bursts):
    """The answers of a burst end one by one, so its batch takes every size."""
    for count, longest, speculation in bursts:
        asked = {"ignore_eos": True, "speculation": speculation}
        bench.seed += count
        bench.run(
            *(
                build_request(
                    bench.pool, "abc", seed=bench.seed + i, max_tokens=longest + i, **asked
                )
                for i in range(count)
            )
        )


@hypothesis_settings(max_examples=8)
@given(BURSTS, PINS, st.sampled_from([1, 0.5]))
@example([(1, 40, None), (16, 40, None), (16, 40, None)], "auto", 1)
def test_healthy_drafters_never_trip_the_guard(pair, bursts, pin, share):
    bench = Watched(pair, guard=True, speculation=pin, share=share)
    for burst in bursts:
        send(bench, [burst])
        assert bench.monitor.slo()["zone"] != "red"
    assert not bench.saved


@hypothesis_settings(max_examples=4)
@given(BURSTS, PINS)
def test_useless_drafters_trip_the_guard_between_bursts(pair, bursts, pin):
    bench = Watched(pair, guard=True, speculation=pin)
    pair.hard = True
    for burst in bursts:
        send(bench, [burst, (1, 110, None)])
    assert bench.monitor.rollout()[0]["guard_tripped"]


def test_a_burst_neither_changes_the_figures_nor_outlasts_the_next_quiet_spell(pair):
    bench = Watched(pair, guard=True)
    before = bench.traffic(8)
    during = bench.traffic(1, at_once=32, max_tokens=40)
    assert (before["zone"], during["zone"]) == ("green", "standby")
    assert (during["steps"], during["speedup"]) == (before["steps"], before["speedup"])
    assert bench.traffic(5)["zone"] == "green"


def test_a_small_share_is_judged_however_many_are_in_the_baseline(pair):
    bench = Watched(pair, share=0.05)
    request = build_request(pair, "abc", max_tokens=40, ignore_eos=True)
    bench.traffic(7, speculation="auto")
    bench.run(*(replace(request, ticket=0.5 + i / 100) for i in range(30)))
    assert bench.monitor.slo()["zone"] == "green"


def test_a_race_of_a_chain_against_off_is_not_taken_for_no_speculation(pair):
    bench = Watched(pair)
    for speculation in 2 * ({"chain": ["near", "big"]}, "off"):
        report = bench.traffic(1, max_tokens=96, speculation=speculation)
        assert report["zone"] == "unknown"


def test_the_share_is_sticky_by_user_and_only_grows_by_adding_users(pair):
    bench = Watched(pair)

    def speculating(share):
        bench.monitor.change(share=share)
        requests = {user: build_request(pair, "a", user=f"u{user}") for user in range(2000)}
        return {
            u for u, r in requests.items() if not bench.scheduler.policy.decide(r, "big").is_off
        }

    few, half = speculating(0.05), speculating(0.5)
    assert few == speculating(0.05) < half
    assert 60 < len(few) < 140 and 900 < len(half) < 1100


@pytest.mark.parametrize(
    ("share", "asked", "on"),
    [(0, "auto", False), (1e-9, "auto", True), (1e-9, None, False), (1, "off", False)],
)
def test_a_request_wins_over_the_share_unless_that_is_zero(pair, share, asked, on):
    bench = Watched(pair, share=share, speculation={"chain": ["near", "big"]})
    [output] = bench.run(
        build_request(pair, "abc", max_tokens=20, ignore_eos=True, speculation=asked)
    )
    assert bool(output.metrics.drafted) == on


def test_arms_that_share_a_batch_are_each_charged_their_own_work(pair):
    bench = Watched(pair, share=0.5, speculation={"chain": ["near", "big"], "lengths": [4]})
    bench.profile.latencies |= {"big": tiny.latency(1, 1), "near": tiny.latency(3, 3)}
    request = build_request(pair, "abc", max_tokens=50, ignore_eos=True, seed=0)
    bench.run(replace(request, ticket=0.1), replace(request, ticket=0.9))
    speculative, baseline = bench.monitor.rollout()[1]
    assert baseline.compute == pytest.approx(0.049)  # Its own rows, at 1 ms each.
    assert speculative.compute > 3 * baseline.compute
    assert (speculative.waited, baseline.waited > 0) == (0, True)


def test_the_comparison_gives_the_right_figures_with_intervals_around_them():
    traces = [Trace(True, i / 1000, 0, 10, 0.1, 0.05, 0, [0.01] * 10) for i in range(1, 101)]
    traces += [
        Trace(False, 0.5, 0, 10, 0.4 + i % 2 * 0.2, 0.3, 0.2, [0.05] * 10) for i in range(20)
    ]
    report = compare(traces)
    ours, theirs = (
        {k: v["value"] if isinstance(v, dict) else v for k, v in arm.items()}
        for arm in report["arms"].values()
    )
    assert [ours[f"time_to_first_token_ms_p{p}"] for p in (50, 95, 99)] == pytest.approx(
        [50, 95, 99]
    )
    assert (ours["requests"], theirs["tokens"], theirs["time_between_tokens_ms_p99"]) == (
        100,
        220,
        50,
    )
    assert (
        theirs["tokens_per_second"],
        theirs["compute_seconds_per_1000_tokens"],
    ) == pytest.approx((20, 30))
    assert 2.5 < report["speedup"]["low"] < report["speedup"]["value"] == pytest.approx(3)
    assert compare([])["speedup"] is None


@pytest.mark.parametrize("faulty", [False, True])
def test_the_audit_gives_way_to_traffic_and_reports_a_difference(pair, monkeypatch, faulty):
    bench, executor = Watched(pair, audit=1), pair.models["big"].executor
    bench.traffic(1, max_tokens=20)
    auditor = bench.scheduler.chores[-1]
    auditor.advance(idle=True)
    bench.scheduler.run_round()
    bench.traffic(1, speculation="off")
    assert (auditor.checked, auditor.is_due(idle=True), auditor.is_due(idle=False)) == (
        0,
        True,
        False,
    )
    forward = executor.forward
    monkeypatch.setattr(
        executor,
        "forward",
        lambda s: np.roll(forward(s), faulty and s[0].positions[-1] > 7, axis=1),
    )
    auditor.advance(idle=True)
    bench.finish()
    audits = bench.monitor.rollout()[0]["audits"]
    assert (audits["checked"], [d["position"] for d in audits["differences"]]) == (1, [6] * faulty)
    assert len(bench.monitor.rollout()[1]) == 1
    bench.assert_no_leak()


@pytest.mark.parametrize(
    "bad",
    [
        {"share": 2},
        {"share": float("nan")},
        {"guard": 1},
        {"red_acceptance": 0.9},
        {"share": 0.5, "speculation": "x"},
    ],
)
def test_a_bad_change_leaves_everything_as_it_was(pair, bad):
    bench = Watched(pair)
    with pytest.raises(RequestError):
        bench.monitor.change(**bad)
    assert (bench.monitor.settings, bench.scheduler.policy.share, bench.saved) == (
        Settings(),
        1,
        [],
    )


def test_a_client_that_names_a_poor_chain_cannot_trip_the_guard(pair):
    bench = Watched(pair, guard=True)
    report = bench.traffic(5, speculation={"chain": ["ngram", "big"]})
    assert (report["zone"], bench.saved) == ("unknown", [])


def test_the_arms_cover_the_same_time_and_the_same_settings(pair, monkeypatch):
    monkeypatch.setattr("specrouter.monitoring.rollout.KEPT", 2)
    bench = Watched(pair)
    bench.traffic(1)
    bench.monitor.change(share=0.5)
    assert not bench.monitor.rollout()[1]
    for ticket in (0.1, 0.9, 0.9, 0.1, 0.9):
        bench.run(replace(build_request(pair, "abc", max_tokens=3), ticket=ticket))
    assert [trace.speculates for trace in bench.monitor.rollout()[1]] == [True, False, False]


def test_the_arms_hold_one_pin_and_share_and_outlast_a_period_of_off(pair):
    bench = Watched(pair, share=0.5)

    def arms_after(*tickets, **changes):
        bench.monitor.change(**changes)
        bench.run(*(replace(build_request(pair, "abc", max_tokens=3), ticket=t) for t in tickets))
        report, traces = bench.monitor.rollout()
        return sorted(trace.speculates for trace in traces), report["compared_since"]

    first = arms_after(0.1, 0.9)
    assert first[0] == [False, True]
    assert arms_after(0.1, 0.9, speculation="off") == arms_after(speculation="auto") == first
    assert arms_after(0.1, 0.9, share=0) == arms_after(share=0.5) == first
    assert arms_after(0.1, share=1)[0] == [True]
    bench.add(build_request(pair, "abc", max_tokens=30, ignore_eos=True))
    bench.scheduler.run_round()  # It begins under one pin, and ends under the next.
    arms, since = arms_after(speculation={"chain": ["near", "big"]})
    assert (arms, since > first[1]) == ([], True)


def test_the_audit_trusts_no_cached_page(pair):
    bench = Watched(pair, audit=1)
    bench.run(build_request(pair, "a" * 40, max_tokens=5, ignore_eos=True))
    bench.passes.clear()
    bench.scheduler.chores[-1].advance(idle=True)
    bench.finish()
    assert sum(bench.rows("big")) == 44

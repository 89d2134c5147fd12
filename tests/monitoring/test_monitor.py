"""Zones, drift, the guard and the audit, on a scheduler whose clock is its profile."""

from dataclasses import replace

import numpy as np
import pytest

from specrouter import RequestError
from specrouter.engine.door import Door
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
        self.monitor = Monitor(Door(self.scheduler), Settings(**settings), self.saved.append)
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


def test_the_audit_trusts_no_cached_page(pair):
    bench = Watched(pair, audit=1)
    bench.run(build_request(pair, "a" * 40, max_tokens=5, ignore_eos=True))
    bench.passes.clear()
    bench.scheduler.chores[-1].advance(idle=True)
    bench.finish()
    assert sum(bench.rows("big")) == 44

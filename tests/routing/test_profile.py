import json

import pytest

from specrouter import SetupError
from specrouter.routing.latency import ROWS, Latency, PassSize
from specrouter.routing.profile import Profile
from specrouter.routing.profile_file import Subject, read_profile, write_profile
from tests import tiny

SUBJECT = Subject({"small": "a", "big": "b"}, "shared-noise", "this machine")


@pytest.fixture
def stored(tmp_path):
    profile = Profile({"small": tiny.latency(5, 1), "big": tiny.latency(100, 10)})
    profile.observed("small", "big", 0.8).observe(True, [(0.99, True), (0.1, False)], [(0.25, 0.5)])
    write_profile(tmp_path / "profile.json", profile, SUBJECT)
    return tmp_path / "profile.json"


def test_latency_learns_a_step_in_its_staircase_and_the_cost_of_context():
    latency = Latency([100.0] * len(ROWS), per_context=0.005)
    truth = {PassSize(1): 80, PassSize(6): 80, PassSize(8): 150, PassSize(1, 4000): 160}
    for _ in range(150):
        for shape, ms in truth.items():
            latency.observe(shape, ms)
    assert [latency.predict(*shape) for shape in truth] == pytest.approx(
        list(truth.values()), rel=0.05
    )
    assert latency.by_rows == sorted(latency.by_rows)


@pytest.mark.parametrize("tile", [6, 12])
def test_latency_learns_that_the_row_after_a_full_tile_is_dear(tile):
    latency = Latency([100.0] * len(ROWS))
    truth = {rows: 100 if rows <= tile else 150 for rows in (1, tile, tile + 1, 16)}
    for _ in range(150):
        for rows, ms in truth.items():
            latency.observe(PassSize(rows), ms)
    assert {rows: latency.predict(rows) for rows in truth} == pytest.approx(truth, rel=0.02)


def test_one_stall_barely_moves_a_latency():
    latency = tiny.latency(100, 1)
    latency.observe(PassSize(1), 60_000)
    assert latency.predict(1) < 110


def test_an_unseen_temperature_starts_from_the_nearest_seen():
    profile = Profile({"big": tiny.latency(1, 1)})
    profile.observed("small", "big", 0.8).observe(True, [(0.5, False)] * 300)
    assert profile.agreement("small", "big", 1.5).acceptance.value < 0.05
    assert list(profile.pairs) == [("small", "big", 0.8)]


def test_a_profile_comes_back_as_it_was_written(stored):
    profile = read_profile(stored, SUBJECT)
    assert profile.latencies["big"] == tiny.latency(100, 10)
    pair = profile.pairs["small", "big", 0.8]
    assert (pair.acceptance.value, pair.total_variation.value, pair.kl.value) == (0.65, 0.25, 0.5)


def test_rows_that_a_profile_lacks_are_interpolated(stored):
    document = json.loads(stored.read_text())
    for rows in ("3", "5", "7", "13"):
        del document["models"][0]["ms_by_rows"][rows]
    stored.write_text(json.dumps(document))
    latency = read_profile(stored, SUBJECT).latencies["small"]
    assert [latency.predict(rows) for rows in (3, 5, 7, 13)] == [5, 5.5, 7, 13]


def test_another_machines_latencies_are_dropped_and_its_agreement_kept(stored):
    profile = read_profile(stored, Subject(SUBJECT.fingerprints, SUBJECT.rule, "another"))
    assert (profile.latencies, len(profile.pairs)) == ({}, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.update(version=2), "format version 2"),
        (lambda d: d.update(rule="classical"), "is stale"),
        (
            lambda d: d["models"][0].update(fingerprint="c"),
            "stale: it was not measured on this small",
        ),
        (lambda d: d.pop("pairs"), "corrupt: 'pairs' is missing"),
        (lambda d: d["models"][0]["ms_by_rows"].update({"1": 0}), "corrupt"),
        (lambda d: d["pairs"][0]["acceptance"].update(value=float("nan")), "corrupt"),
        (lambda d: d["pairs"][0]["acceptance"].update(value="high"), "corrupt"),
        (lambda d: d["pairs"][0]["by_confidence"].pop(), "corrupt"),
    ],
)
def test_a_stale_or_corrupt_profile_is_never_trusted(stored, spoil, message):
    document = json.loads(stored.read_text())
    spoil(document)
    stored.write_text(json.dumps(document))
    with pytest.raises(SetupError, match=message):
        read_profile(stored, SUBJECT)

"""Files of every released version must open whole. The samples here are never edited."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from specrouter.models.pool_file import ModelSpec, PoolSpec, read_pool
from specrouter.monitoring.settings import read_settings
from specrouter.routing.profile_file import Subject, read_profile
from tests.formats.surface import surface

HERE = Path(__file__).parent


def test_a_pool_file_of_version_1():
    place = {"backend": "torch", "device": "cuda:0,cuda:1", "dtype": "bfloat16"}
    copy = ModelSpec(
        "big-int4-12-layers", "org/big@v2", "int4", from_target=True, layers=12, **place
    )
    drafters = ModelSpec("small", "org/small", "auto"), copy
    target = ModelSpec("big", "org/big@v2", **place)
    assert read_pool(HERE / "pool-1.toml") == PoolSpec("sample", target, drafters, "classical")


@pytest.mark.parametrize("version", [1, 2])
def test_admin_settings_of_each_version(tmp_path, version):
    text = (HERE / f"admin-{version}.json").read_text()
    (tmp_path / "copy.json").write_text(text)  # A file that cannot be read is moved.
    settings = asdict(read_settings(tmp_path / "copy.json"))
    assert {"version": version, **settings}.items() >= json.loads(text).items()


def test_a_profile_of_version_1():
    stored = json.loads((HERE / "profile-1.json").read_text())
    fingerprints = {model["name"]: model["fingerprint"] for model in stored["models"]}
    profile = read_profile(
        HERE / "profile-1.json", Subject(fingerprints, stored["rule"], stored["machine"])
    )
    for model in stored["models"]:
        assert {
            rows: profile.pass_ms(model["name"], int(rows)) for rows in model["ms_by_rows"]
        } == model["ms_by_rows"]
    assert len(profile.pairs) == len(stored["pairs"]) > 0
    for pair in stored["pairs"]:
        key = tuple(pair.pop(name) for name in ("drafter", "verifier", "temperature"))
        assert asdict(profile.pairs[key]) == pair


def test_what_release_1_offered_to_programs_is_all_still_there(tmp_path):
    released = (HERE / "surface-1.txt").read_text().splitlines()
    assert set(released) - set(surface(tmp_path)) == set()

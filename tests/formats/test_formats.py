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
GREEDY = "{'temperature': 0} gives [33, 82, 201, 109, 58, 200, 192, 173, 10, 21, 174, 243, 133, 236"
# Released lines that were changed on purpose, and what they became. CHANGELOG.md has each.
CHANGED = {
    "Options.fields KEYWORD_ONLY hub_kernels = True": (
        "Options.fields KEYWORD_ONLY hub_kernels = False"
    ),
    # Attention rounds otherwise. In float32 the logits of 100 and 32 are 3.5651 and 3.5649.
    f"{GREEDY}, 100, 206, 207, 201, 41, 235, 71, 40, 216, 201]": (
        f"{GREEDY}, 32, 225, 211, 71, 22, 125, 119, 239, 64, 42]"
    ),
}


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


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    return set(surface(tmp_path_factory.mktemp("surface")))


@pytest.mark.parametrize("release", [1, 2])
def test_what_a_release_offered_to_programs_is_all_still_there(offered, release):
    released = (HERE / f"surface-{release}.txt").read_text().splitlines()
    assert {CHANGED.get(line, line) for line in released} - offered == set()

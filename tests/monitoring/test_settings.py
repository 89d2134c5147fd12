import json

import pytest

from specrouter import RequestError
from specrouter.monitoring.settings import Settings, read_settings, save_changes, starting_settings


@pytest.mark.parametrize(
    ("saved", "remedies"),
    [
        ({"speculation": "off"}, ['/admin/chain with {"speculation": "auto"}']),
        ({"share": 0.0}, ['/admin/rollout with {"share": 1}']),
        ({"share": 0.5}, []),
    ],
)
def test_a_start_says_when_a_saved_setting_turns_speculation_off(tmp_path, caplog, saved, remedies):
    save_changes(tmp_path / "admin.json", saved)
    starting_settings(tmp_path / "admin.json")
    lines = [line for line in caplog.messages if line.startswith("Speculation is off")]
    for line, way in zip(lines, remedies, strict=True):
        assert way in line
        assert str(tmp_path / "admin.json") in line


@pytest.mark.parametrize(
    "bad",
    [
        {"share": 1.01},
        {"share": "0.5"},
        {"share": True},
        {"audit": float("nan")},
        {"drift": -1},
        {"green_speedup": float("inf")},
        {"red_speedup": 2},
        {"guard": 1},
        {"guard_reason": 7},
        {"self": 1},
    ],
)
def test_a_bad_value_is_refused_by_name_and_a_file_that_holds_it_is_kept_aside(tmp_path, bad):
    with pytest.raises(RequestError) as refusal:
        Settings().changed(**bad)
    assert [refusal.value.param] == list(bad)
    (path := tmp_path / "admin.json").write_text(text := json.dumps({"version": 2} | bad))
    assert read_settings(path) == Settings()
    assert path.with_suffix(".corrupt").read_text() == text


def test_whole_numbers_are_numbers_up_to_each_limit():
    settings = Settings().changed(share=0, audit=1, green_speedup=100)
    assert (settings.share, settings.audit, settings.green_speedup) == (0, 1, 100)

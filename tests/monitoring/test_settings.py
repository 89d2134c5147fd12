import pytest

from specrouter.monitoring.settings import save_changes, starting_settings


@pytest.mark.parametrize(
    ("saved", "undoing"),
    [
        ({"speculation": "off"}, ['/admin/chain with {"speculation": "auto"}']),
        ({"share": 0.0}, ['/admin/rollout with {"share": 1}']),
        ({"share": 0.5}, []),
    ],
)
def test_a_start_says_when_a_saved_setting_turns_speculation_off(tmp_path, caplog, saved, undoing):
    save_changes(tmp_path / "admin.json", saved)
    starting_settings(tmp_path / "admin.json")
    lines = [line for line in caplog.messages if line.startswith("Speculation is off")]
    for line, way in zip(lines, undoing, strict=True):
        assert way in line
        assert str(tmp_path / "admin.json") in line

import logging

import pytest

from specrouter.backends.opening import open_pool
from specrouter.models.pool_file import choose_pool
from tests import ggufs, tiny


@pytest.fixture
def said(caplog):
    def open_(*pool):
        with caplog.at_level(logging.INFO, "specrouter.backends.drafter_notes"):
            open_pool(choose_pool(*pool), threads=1)
        return [r.getMessage() for r in caplog.records if r.name.endswith("drafter_notes")]

    return open_


def test_a_start_says_why_a_named_drafter_is_there(said, folder):
    [line] = said(folder / "big", None, [str(folder / "far")])
    assert line.startswith("Drafter far: a model that you or the pool's file named. A pass reads")


def test_a_start_says_why_the_target_has_a_copy(said, folder):
    [line] = said(folder / "big", None, [])
    assert "a copy of the target, rounded to int4, made because you named no drafter" in line


def test_a_start_says_why_there_is_no_drafter(said, tmp_path):
    [line] = said(ggufs.write(tmp_path / "m.gguf", tiny.model(), lambda _: "Q4_0"), None, [])
    assert line.startswith("No model drafts for m: you named none") and "--draft" in line

"""A model that is named alone, with tiny models in the places where known drafters would be."""

import logging
import shutil
from functools import partial

import pytest
from huggingface_hub import constants

from specrouter import SpecRouter
from specrouter.backends.opening import open_pool
from specrouter.memo import Memo
from specrouter.models import known_drafters, machine
from specrouter.models.known_drafters import Known
from specrouter.models.pool_file import choose_pool
from tests import ggufs, tiny

ADVICE = "add --draft o/Small"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    """The hub is out of reach, so any download would fail."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    know(monkeypatch)
    caplog.set_level(logging.INFO, "specrouter")


def know(monkeypatch, parameters=1e3, family="llama", vocabulary=tiny.VOCABULARY):
    known = Known("o/Small", parameters, (family,), (vocabulary,))
    monkeypatch.setattr(known_drafters, "KNOWN", [known])


def snapshot(tmp_path, repository):
    path = (
        tmp_path / "cache" / f"models--{repository.replace('/', '--')}" / "snapshots" / ("a" * 40)
    )
    path.mkdir(parents=True)
    return path


@pytest.fixture(scope="module")
def pool_of(tmp_path_factory):
    return partial(tiny.pool_of, memo=Memo(tmp_path_factory.mktemp("memo")))


@pytest.fixture
def cached(folder, tmp_path):
    return shutil.copytree(folder / "near", snapshot(tmp_path, "o/Small"), dirs_exist_ok=True)


def test_a_drafter_in_the_cache_joins_the_pool_and_changes_no_token(folder, cached, caplog):
    with SpecRouter(folder / "big") as router:
        assert list(router.pool.models) == ["big-int4", "Small", "big"]
        off, on = (
            router.generate("abc", max_tokens=30, ignore_eos=True, seed=1, speculation=choice)
            for choice in ("off", {"chain": ["Small", "big"], "lengths": [3]})
        )
    assert on.token_ids == off.token_ids
    assert on.metrics.report()["num_accepted_draft_tokens"]
    assert ADVICE not in caplog.text


def test_one_that_is_missing_is_named_in_one_line(pool_of, folder, caplog):
    assert list(pool_of(folder / "big").models) == ["big-int4", "big"]
    assert sum(ADVICE in line for line in caplog.messages) == 1


@pytest.mark.parametrize("in_cache", [False, True], ids=["beside", "cache"])
def test_its_best_gguf_file_is_found_beside_the_target_or_in_the_cache(
    pool_of, tmp_path, cached, in_cache
):
    place = snapshot(tmp_path, "other/Small-GGUF") if in_cache else tmp_path
    target, best = ggufs.write(tmp_path / "m.gguf", tiny.model()), place / "o_small.Q8_0.gguf"
    for path in (best, place / "Small-f16.gguf", place / "NotSmall-Q8_0.gguf"):
        shutil.copy(target, path)
    assert pool_of(target).models["Small"].placement.source.files == {best}


@pytest.mark.parametrize("lacking", ["model.safetensors", "tokenizer.json", "config.json"])
def test_half_a_download_does_not_stop_the_start(pool_of, folder, cached, caplog, lacking):
    (cached / lacking).unlink()
    assert list(pool_of(folder / "big").models) == ["big-int4", "big"]
    assert ADVICE in caplog.text


@pytest.mark.parametrize("change", [{"parameters": 1e6}, {"family": "qwen3"}, {"vocabulary": 9}])
def test_one_too_large_to_pay_or_for_another_model_is_passed_over(
    pool_of, folder, cached, monkeypatch, caplog, change
):
    know(monkeypatch, **change)
    assert list(pool_of(folder / "big").models) == ["big-int4", "big"]
    assert "Small" not in caplog.text


def test_a_pool_that_was_spelt_out_is_left_as_it_is(pool_of, folder, cached, tmp_path):
    assert list(pool_of(folder / "big", folder / "far").models) == ["far", "big"]
    (tmp_path / "alone.toml").write_text(f"[target]\nmodel = '{folder / 'big'}'")
    assert list(open_pool(choose_pool(tmp_path / "alone.toml", None, ())).models) == ["big"]


def test_when_memory_is_short_the_copy_goes_first_and_then_the_drafter(
    pool_of, folder, cached, monkeypatch
):
    copy, small, big = (m.placement for m in pool_of(folder / "big").models.values())
    for kept in ([small, big], [big]):
        needed = (256 << 20) + sum(each.held_bytes + 512 * each.kv_bytes for each in kept)
        monkeypatch.setattr(machine, "free_memory", lambda n=needed: n + copy.held_bytes / 2)
        pool = pool_of(folder / "big", max_model_len=512)
        assert list(pool.models) == [each.spec.name for each in kept]

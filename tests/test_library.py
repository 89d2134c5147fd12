import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from specrouter import EngineError, RequestError, SetupError, SpecRouter
from specrouter.engine.queue import Queue
from specrouter.engine.scheduler import Scheduler
from specrouter.files import shipped
from specrouter.profiling.calibration import subject_of
from specrouter.routing.profile_file import read_profile

LONG = {"max_tokens": 400, "ignore_eos": True}


@pytest.fixture(scope="module")
def router(folder):
    with SpecRouter(folder / "tiny.toml") as router:
        yield router


def test_a_seed_gives_the_same_answer_from_many_threads(router):
    def answer(seed):
        return router.generate("abc", max_tokens=30, seed=seed, ignore_eos=True).token_ids

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(answer, range(16)))
    assert together == [answer(seed) for seed in range(16)]
    assert len(set(map(tuple, together))) == 16
    assert answer(None) != answer(None)


def test_closing_a_stream_cancels_its_request(router):
    stream = router.stream("abc", **LONG)
    next(stream)
    stream.close()
    assert not router.engine.call(lambda control: sum(control.occupancy()[:2])).result()


@pytest.mark.parametrize(
    "settings",
    [
        {"temprature": 1},
        {"temperature": "hot"},
        {"top_k": 1.5},
        {"seed": True},
        {"logit_bias": {"a": 1}},
    ],
)
def test_a_bad_setting_is_refused_before_the_stream_starts(router, settings):
    with pytest.raises(RequestError) as caught:
        router.stream("abc", **settings)
    assert caught.value.param in settings


def test_an_engine_that_dies_fails_its_requests(folder, monkeypatch):
    monkeypatch.setattr(Scheduler, "run_round", lambda _: 1 / 0)
    with SpecRouter(target=folder / "big") as router:
        for _ in range(2):
            with pytest.raises(EngineError, match="the engine stopped: division by zero"):
                router.generate("abc")
        assert not router.engine.is_running


def test_a_corrupt_profile_is_reported_and_rebuilt(folder, tmp_path, caplog):
    (tmp_path / "profile.json").write_text("{")
    with SpecRouter(target=folder / "big", profile=tmp_path / "profile.json") as router:
        assert router.profile()["models"][0]["ms_by_rows"]["1"] > 0
    assert "profile.json is corrupt" in caplog.text
    with pytest.raises(SetupError, match="there is no profile"):
        SpecRouter(target=folder / "big", profile=tmp_path / "missing.json")


def test_the_engine_imports_without_the_web_stack():
    """`import specrouter` alone would show nothing: it loads the engine on first use."""
    code = (
        "import sys; sys.modules.update(fastapi=None, starlette=None, pydantic=None)\n"
        "from specrouter import SpecRouter\n"
        "assert 'specrouter.engine.scheduler' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_real_small_pool_answers_the_same_with_and_without_speculation():
    messages = [
        {"role": "user", "content": "What is the capital of France, and what is it known for?"}
    ]
    with SpecRouter("smollm2-small") as router:
        stored = read_profile(shipped("profiles") / "smollm2-small.json", subject_of(router.pool))
        assert 0.6 < stored.pairs["135m", "360m", 0.0].acceptance.value < 0.9
        for temperature in (0.8, 0):
            off, auto, pinned = (
                router.generate(
                    messages, max_tokens=32, temperature=temperature, seed=1, speculation=choice
                )
                for choice in (
                    "off",
                    "auto",
                    {"chain": ["ngram", "135m", "360m"], "lengths": [3, 4]},
                )
            )
            assert off.token_ids == auto.token_ids == pinned.token_ids
    assert "Paris" in off.text
    assert pinned.metrics.report()["mean_acceptance_length"] > 2


def test_rounds_that_get_nowhere_count_as_a_hang(folder, monkeypatch):
    monkeypatch.setattr(Queue, "grant", lambda *_: {})
    with SpecRouter(target=folder / "big", step_timeout=0.5) as router:
        with pytest.raises(EngineError, match="hung"):
            router.generate("abc")
        assert not router.engine.is_running

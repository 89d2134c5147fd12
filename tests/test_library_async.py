"""`agenerate` and `astream`."""

import asyncio
import gc
import threading
import weakref

import pytest

from specrouter import EngineError, ParsedOutput, RequestError, SpecRouter
from specrouter.engine.scheduler import Scheduler
from specrouter.intake import checks
from specrouter.models.tokenizer import Tokenizer

LONG = {"max_tokens": 400, "ignore_eos": True}
PATIENCE_S = 60


@pytest.fixture(scope="module")
def router(folder):
    with SpecRouter(target=folder / "big", threads=1) as router:
        yield router


@pytest.fixture
def stalled(monkeypatch):
    """No request gets a second token. It is set once one has its first."""
    began, run_round = threading.Event(), Scheduler.run_round

    def once(scheduler):
        if not any(generation.produced for generation in scheduler.queue):
            return run_round(scheduler)
        began.set()
        return False

    monkeypatch.setattr(Scheduler, "run_round", once)
    return began


def in_engine(router):
    return router.engine.call(lambda control: sum(control.occupancy()[:2])).result()


def test_concurrent_answers_equal_the_blocking_ones(router):
    chat, settings = [{"role": "user", "content": "Hi"}], {"max_tokens": 20, "logprobs": 1}

    async def streamed(seed):
        return ParsedOutput.join([p async for p in router.astream(chat, seed=seed, **settings)])

    async def answers():
        whole = (router.agenerate(chat, seed=seed, **settings) for seed in range(3))
        return await asyncio.gather(*whole, *map(streamed, range(3, 6)))

    for seed, answer in enumerate(asyncio.run(answers())):
        expected = router.generate(chat, seed=seed, **settings)
        assert (answer.content, answer.logprobs) == (expected.content, expected.logprobs)


@pytest.mark.parametrize(("owner", "name"), [(Tokenizer, "encode"), (checks, "compile_grammar")])
def test_the_loop_runs_while_a_request_is_prepared(router, monkeypatch, owner, name):
    work = getattr(owner, name)

    async def main():
        loop = asyncio.get_running_loop()

        def needing_the_loop(*arguments):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(PATIENCE_S)
            return work(*arguments)

        monkeypatch.setattr(owner, name, needing_the_loop)
        return await router.agenerate("abc", guided_choice=["yes"])

    assert asyncio.run(main()).text == "yes"


def test_cancelling_or_closing_cancels_the_request(router, stalled):
    async def main():
        task = asyncio.create_task(router.agenerate("abc", **LONG))
        await asyncio.to_thread(stalled.wait, PATIENCE_S)
        assert in_engine(router) == 1
        task.cancel()
        await asyncio.wait([task])
        assert in_engine(router) == 0

        stream = router.astream("abc", **LONG)
        await anext(stream)
        assert in_engine(router) == 1
        await stream.aclose()
        assert in_engine(router) == 0

    asyncio.run(main())


def test_cancelling_abandons_a_grammar_that_is_compiling(router, monkeypatch):
    compiling, was_abandoned = threading.Event(), []

    def endless(grammar, tokenizer, abandoned):
        compiling.set()
        was_abandoned.append(abandoned.wait(PATIENCE_S))

    async def main():
        task = asyncio.create_task(router.agenerate("abc", guided_regex="a+"))
        await asyncio.to_thread(compiling.wait, PATIENCE_S)
        task.cancel()

    monkeypatch.setattr(checks, "compile_grammar", endless)
    asyncio.run(main())
    assert was_abandoned == [True]


def test_errors_and_warnings_reach_the_caller(folder, stalled):
    async def main(router):
        with pytest.raises(RequestError, match="temperature"):
            await router.agenerate("abc", temperature=-1)
        stream = router.astream("abc", tools=[{"name": "f"}], **LONG)
        with pytest.warns(UserWarning, match="tools"):
            await anext(stream)
        router.close()
        with pytest.raises(EngineError, match="shut down"):
            await anext(stream)

    asyncio.run(main(SpecRouter(target=folder / "big", threads=1)))


def test_a_loop_that_closes_under_a_stream_does_not_harm_the_engine(folder, stalled):
    with SpecRouter(target=folder / "big", threads=1) as router:
        loop, stream = asyncio.new_event_loop(), router.astream("abc", **LONG)
        loop.run_until_complete(anext(stream))
        loop.close()
    assert not router.engine.is_running


def test_a_router_that_has_answered_is_freed_without_the_collector(folder):
    router = SpecRouter(target=folder / "big", threads=1)
    alive, chat = weakref.ref(router), [{"role": "user", "content": "Hi"}]
    gc.collect()
    gc.disable()
    try:
        router.generate(chat, max_tokens=2)
        asyncio.run(router.agenerate(chat, max_tokens=2))
        del router
        assert alive() is None
    finally:
        gc.enable()

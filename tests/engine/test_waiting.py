"""What waits costs a round next to nothing, however long it is. The tests count look-ups."""

from dataclasses import replace

import pytest

from specrouter.engine.request import Speculation
from specrouter.intake.checks import build_request
from specrouter.kv.states import recurrence
from specrouter.kv.text import Text
from tests import tiny

PAGES = 256
PROMPT = [2 + n % 251 for n in range(16 * PAGES + 1)]


def opened(built, folder):
    return tiny.pool_of(tiny.save(built, folder / "big"), threads=1, kv_memory=64 << 20)


@pytest.fixture(scope="module")
def long_pool(tmp_path_factory):
    return opened(tiny.model(max_position_embeddings=8192), tmp_path_factory.mktemp("long"))


def ask(pool, prompt, max_tokens, **fields):
    request = build_request(pool, prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
    return replace(request, speculation=Speculation(("big",)), **fields)


def look_ups_in_a_round(bench, monkeypatch):
    """Those of the requests that go on waiting."""
    digest, texts, queue = Text.digest, [], bench.scheduler.queue
    with monkeypatch.context() as patch:
        patch.setattr(Text, "digest", lambda text, i: texts.append(text) or digest(text, i))
        bench.scheduler.run_round()
    return sum(texts.count(g.transcript.text) for g in queue if g not in queue.running)


@pytest.mark.parametrize("family", ["choices", None])
@pytest.mark.parametrize("scarce", ["places", "pages"])
def test_a_round_walks_no_cached_page_of_a_waiting_request(long_pool, monkeypatch, scarce, family):
    bench = tiny.Bench(long_pool, PAGES + 2, max_running=1 if scarce == "places" else 32)
    [expected] = bench.run(ask(long_pool, PROMPT, 2))
    bench.add(ask(long_pool, [1] * 40, 9))
    bench.scheduler.run_round()
    bench.add(*(waiting := [ask(long_pool, PROMPT, 2, family=family) for _ in range(20)]))
    # With a place to spare, each request looks up the one page that it would have to share.
    most = 0 if scarce == "places" else 1 if family else 20
    for _ in range(3):
        assert look_ups_in_a_round(bench, monkeypatch) <= most
        assert len(bench.scheduler.queue.running) == 1
    bench.finish()
    assert all(bench.output(request).token_ids == expected.token_ids for request in waiting)
    assert bench.output(waiting[0]).cached_tokens > 0.98 * len(PROMPT)
    bench.assert_no_leak()


def test_a_request_joins_one_whose_pages_it_shares_where_both_would_not_fit(long_pool, monkeypatch):
    bench, first = tiny.Bench(long_pool, PAGES + 4), ask(long_pool, PROMPT, 12)
    bench.add(first)
    while not bench.heard[first]:
        bench.scheduler.run_round()
    bench.add(
        ask(long_pool, PROMPT[:-17] + [1] * 17, 5), ask(long_pool, PROMPT[:-99] + [1] * 99, 5)
    )
    bench.scheduler.run_round()
    assert len(bench.scheduler.queue.running) == 2
    assert look_ups_in_a_round(bench, monkeypatch) <= 1


def test_a_prefix_that_recurrent_layers_cannot_resume_is_walked_for_one_request(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(recurrence, "_INTERVAL", 1000)  # So that no state lies within the prefix.
    pool = opened(tiny.family("qwen3_5", max_position_embeddings=8192), tmp_path)
    bench, first = tiny.Bench(pool, PAGES + 40), ask(pool, PROMPT, 12)
    bench.add(first)
    while not bench.heard[first]:
        bench.scheduler.run_round()
    bench.add(*(ask(pool, [*PROMPT[: 16 * 200], 1], 2) for _ in range(20)))
    assert look_ups_in_a_round(bench, monkeypatch) < 3 * 200
    assert len(bench.scheduler.queue.running) == 1

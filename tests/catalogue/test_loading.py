"""Pools that are loaded on demand, and unloaded."""

import asyncio
import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from specrouter import SpecRouter
from specrouter.backends.loader import Loader
from specrouter.backends.sharing import Shared
from specrouter.catalogue.catalogue import Limits
from specrouter.engine.scheduler import Scheduler
from specrouter.models import machine
from specrouter.server import answering
from tests.catalogue.serving import serving
from tests.live import eventually

NAMES = ("big", "near", "far")
ASKED = {"prompt": "abc", "max_tokens": 12, "ignore_eos": True, "seed": 5}
ONE = Limits(max_loaded=1)


@pytest.fixture(scope="module")
def models(folder):
    return [folder / name for name in NAMES]


@pytest.fixture(scope="module")
def answers(models):
    texts = {}
    for model in models:
        with SpecRouter(model, threads=1) as router:
            texts[model.name] = router.generate(**ASKED).text
    assert len(set(texts.values())) == len(texts)
    return texts


@pytest.fixture
def threads():
    with ThreadPoolExecutor(12) as threads:
        yield threads


class Gate:
    """Holds up some work until it is opened, and counts the work that has come."""

    def __init__(self):
        self.opened, self.arrivals = threading.Event(), []

    def wait(self, name):
        self.arrivals.append(name)
        assert self.opened.wait(60)


@pytest.fixture
def slow_load(monkeypatch):
    """Of `near`."""
    gate, load = Gate(), Loader.load

    def slowly(loader, placements, kv):
        if placements[-1].spec.name == "near":
            gate.wait("near")
        return load(loader, placements, kv)

    monkeypatch.setattr(Loader, "load", slowly)
    yield gate
    gate.opened.set()


@pytest.fixture
def endless(monkeypatch):
    """Until it is set, `big` makes only the first token of an answer."""
    release, run_round = threading.Event(), Scheduler.run_round

    def slowly(scheduler):
        begun = any(generation.produced for generation in scheduler.queue.running)
        if scheduler.pool.target == "big" and begun and not release.wait(0.01):
            return False
        return run_round(scheduler)

    monkeypatch.setattr(Scheduler, "run_round", slowly)
    yield release
    release.set()


def ask(server, name):
    reply = server.http.post("/v1/completions", json=ASKED | {"model": name})
    return reply.json()["choices"][0]["text"] if reply.is_success else reply


def states(server):
    listed = server.http.get("/admin/models").json()["models"]
    return {model["name"]: (model["state"], model["requests"]) for model in listed}


def test_a_request_loads_its_pool_and_nothing_else_does(models, answers):
    with serving(*models) as server:
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [*NAMES]
        for path in ("/health", "/metrics", "/api/tags", "/v1/models/far"):
            server.http.get(path).raise_for_status()
        server.http.post("/api/show", json={"model": "far"}).raise_for_status()
        assert server.http.get("/admin/slo").json()["error"]["code"] == "model_not_loaded"
        assert ask(server, "other").status_code == 404
        assert not server.loaded()
        assert (ask(server, "far"), ask(server, None)) == (answers["far"], answers["big"])
        assert server.loaded().keys() == {"big", "far"}


def test_a_load_is_shared_and_holds_up_no_other_model(models, answers, slow_load, threads):
    with serving(*models) as server:
        ask(server, "big")
        waiting = [threads.submit(ask, server, "near") for _ in range(3)]
        eventually(lambda: states(server)["near"] == ("loading", 3) and slow_load.arrivals)
        assert ask(server, "big") == answers["big"]
        slow_load.opened.set()
        assert [each.result() for each in waiting] == [answers["near"]] * 3
        assert slow_load.arrivals == ["near"]


@pytest.mark.parametrize(
    ("path", "body", "first"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}, b": waiting\n\n"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
            b"event: ping",
        ),
        ("/api/generate", {"prompt": "a", "options": {"num_predict": 2}}, b" "),
    ],
)
def test_a_stream_is_kept_alive_while_it_waits(models, slow_load, monkeypatch, path, body, first):
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.01)
    body = body | {"model": "near", "stream": True}
    with serving(*models) as server, server.http.stream("POST", path, json=body) as reply:
        pieces = reply.iter_bytes()
        assert next(pieces).startswith(first)
        slow_load.opened.set()
        rest = b"".join(pieces)
        assert b"speculative_decoding" in rest and b"error" not in rest


def test_only_so_many_requests_wait_for_a_load(models, slow_load, threads):
    with serving(*models, limits=Limits(max_waiting=1)) as server:
        waiting = threads.submit(ask, server, "near")
        eventually(lambda: slow_load.arrivals)
        assert ask(server, "near").status_code == 429
        slow_load.opened.set()
        assert isinstance(waiting.result(), str)


def test_a_load_that_fails_unloads_nothing_and_is_tried_again(models, answers, tmp_path):
    copy = shutil.copytree(models[1], tmp_path / "near")
    with serving(models[0], copy, limits=ONE) as server:
        ask(server, "big")
        (copy / "config.json").rename(tmp_path / "aside")
        reply = ask(server, "near")
        assert reply.status_code == 500
        assert "cannot load near: " in reply.text and "no config.json" in reply.text
        assert server.loaded().keys() == {"big"}
        (tmp_path / "aside").rename(copy / "config.json")
        assert ask(server, "near") == answers["near"]


def test_a_panic_in_a_load_is_that_loads_error(models, answers, tmp_path):
    words = shutil.copytree(models[1], tmp_path / "near") / "tokenizer.json"
    broken = {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}
    words.write_text(json.dumps(json.loads(words.read_text()) | broken))
    with serving(models[0], words.parent) as server:
        assert ask(server, "near").status_code == 500
        assert ask(server, "big") == answers["big"]


def test_a_reader_that_stalls_does_not_keep_its_model_loaded(models, answers, monkeypatch):
    stalled, call = threading.Event(), answering.Answer.__call__

    async def stalling(answer, scope, receive, send):
        async def blocked(message):
            while message.get("more_body") and not stalled.is_set():
                await asyncio.sleep(0.01)
            await send(message)

        await call(answer, scope, receive, blocked)

    monkeypatch.setattr(answering.Answer, "__call__", stalling)
    with (
        serving(*models, limits=ONE) as server,
        server.http.stream("POST", "/v1/completions", json=ASKED | {"stream": True}) as slow,
    ):
        assert ask(server, "near") == answers["near"]
        stalled.set()
        chunks = [json.loads(line[6:]) for line in slow.iter_lines() if line.startswith("data: {")]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == answers["big"]


def test_a_model_that_needs_two_busy_ones_gone_has_its_turn(models, threads, monkeypatch):
    served = threading.Event()

    def keep_busy(name):
        while not served.is_set():
            ask(server, name)

    def clear_space(shared, least, wished, free, make_room):
        is_large = free.args[0].name == "far"
        make_room(lambda: is_large and bool(server.loaded()))

    monkeypatch.setattr(Shared, "clear_space", clear_space)
    with serving(*models) as server:
        try:
            for name in ("big", "near") * 2:
                threads.submit(keep_busy, name)
            eventually(lambda: len(server.loaded()) == 2)
            assert isinstance(ask(server, "far"), str)
        finally:
            served.set()
            threads.shutdown()


def test_the_longest_idle_pool_makes_way(models):
    with serving(*models, limits=Limits(max_loaded=2)) as server:
        for name in ("big", "near", "big", "far"):
            ask(server, name)
        assert server.loaded().keys() == {"big", "far"}


def test_short_memory_unloads_a_pool_unless_that_could_not_help(models, monkeypatch):
    with serving(*models) as server:
        ask(server, "big")
        monkeypatch.setattr(machine, "free_memory", lambda: 1 << (28 if server.loaded() else 32))
        ask(server, "near")
        assert server.loaded().keys() == {"near"}
        monkeypatch.setattr(type(server.loaded()["near"].router.pool.source), "stored_bytes", 1e12)
        monkeypatch.setattr("specrouter.models.placement.Placement.held_bytes", 1e12)
        assert "not enough memory" in ask(server, "far").text
        assert server.loaded().keys() == {"near"}


def test_a_busy_pool_finishes_but_takes_no_more_until_the_other_has_had_its_turn(
    models, answers, endless, threads
):
    order = []

    def note(name):
        text = ask(server, name)
        order.append(name)
        return text

    with serving(*models, limits=ONE) as server:
        first = threads.submit(note, "big")
        eventually(lambda: states(server)["big"] == ("loaded", 1))
        other = threads.submit(note, "near")
        eventually(lambda: any(slot.makes_way_for for slot in server.catalogue._slots.values()))
        later = threads.submit(note, "big")
        eventually(lambda: states(server)["big"] == ("loaded", 2))
        endless.set()
        texts = [each.result() for each in (first, other, later)]
        assert order == ["big", "near", "big"]
        assert texts == [answers[name] for name in order]


def test_a_busy_pool_stays_if_the_others_client_leaves(models, endless, threads, monkeypatch):
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.01)
    with serving(*models, limits=ONE) as server:
        first = threads.submit(ask, server, "big")
        eventually(lambda: states(server)["big"] == ("loaded", 1))
        engine, body = server.loaded()["big"], ASKED | {"model": "near", "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body):
            eventually(lambda: any(slot.makes_way_for for slot in server.catalogue._slots.values()))
        eventually(lambda: states(server)["near"] == ("unloaded", 0))
        endless.set()
        assert first.result() == ask(server, "big")
        assert server.loaded() == {"big": engine}


def test_answers_are_the_same_through_many_switches(models, answers, threads):
    with serving(*models, limits=Limits(max_loaded=2)) as server:
        names = [NAMES[(i * i + i // 2) % 3] for i in range(45)]
        assert list(threads.map(lambda name: ask(server, name), names)) == [
            *map(answers.get, names)
        ]


def test_an_idle_pool_goes_after_its_time_but_never_under_a_request(models, endless, threads):
    with serving(*models, limits=Limits(keep_alive_s=0.01)) as server:
        running = threads.submit(ask, server, "big")
        eventually(lambda: states(server)["big"] == ("loaded", 1))
        ask(server, "near")
        eventually(lambda: server.loaded().keys() == {"big"})
        endless.set()
        assert isinstance(running.result(), str)
        eventually(lambda: not server.loaded())


def test_ollamas_keep_alive_loads_keeps_and_unloads(models):
    def send(**body):
        return server.http.post("/api/generate", json={"model": "far"} | body).json()

    with serving(*models, limits=Limits(keep_alive_s=0.01)) as server:
        assert send(keep_alive=0)["done_reason"] == "unload"
        assert send(keep_alive="1h30m")["done_reason"] == "load"
        assert 5000 < server.catalogue.seconds_left(server.catalogue.entries[2]) <= 5400
        send(prompt="a", stream=False, keep_alive=0, options={"num_predict": 1})
        eventually(lambda: not server.loaded())


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_pool_that_was_frozen_is_freed(folder, backend):
    with serving(folder / "tiny.toml", folder / "far", limits=ONE, backend=backend) as server:
        ask(server, "tiny")
        pool = server.loaded()["tiny"].router.pool
        remains = [
            weakref.ref(pool.tokenizer),
            *(weakref.ref(m.executor) for m in pool.models.values()),
        ]
        del pool
        gc.freeze()
        try:
            ask(server, "far")
            assert [each() for each in remains] == [None] * len(remains)
        finally:
            gc.unfreeze()


def test_pools_share_threads_and_a_drafters_weights_but_not_its_kv(folder, tmp_path, answers):
    for name in ("big", "near"):
        text = f'target.model = "{folder / name}"\ndrafters = [{{model = "{folder}/far"}}]'
        (tmp_path / f"{name}.toml").write_text(text)
    with serving(folder=tmp_path) as server:
        for name in ("big", "near"):
            body = ASKED | {"model": name, "speculation": {"chain": ["far", name], "lengths": [3]}}
            reply = server.http.post("/v1/completions", json=body).json()
            assert reply["choices"][0]["text"] == answers[name]
        one, other = (each.router.pool for each in server.loaded().values())
        assert one.models["far"].executor.weights is other.models["far"].executor.weights
        assert one.models["far"].executor.stores is not other.models["far"].executor.stores
        assert one.models["big"].executor.weights.cpu is other.models["near"].executor.weights.cpu
        assert one.time_sharing is other.time_sharing


@pytest.mark.parametrize("saved", [True, False])
def test_admin_settings_are_each_pools_own_and_outlast_its_unloading(models, tmp_path, saved):
    if not saved:
        (tmp_path / "admin").write_text("in the way")
    with serving(*models, limits=ONE, state_dir=tmp_path) as server:
        reply = server.http.put("/admin/chain?model=near", json={"speculation": "off"}).json()
        assert ("warning" not in reply) == saved
        for name, speculation in (("big", "auto"), ("near", "off")):
            ask(server, name)
            assert (
                server.http.get(f"/admin/chain?model={name}").json()["speculation"] == speculation
            )
        assert server.http.get("/admin/chain").status_code == 409
        assert server.http.get("/admin/chain?model=other").status_code == 404
        assert not saved or json.loads((tmp_path / "admin" / "near.json").read_text())


def test_metrics_name_their_model(models):
    with serving(*models) as server:
        for name in ("big", "far", "far"):
            ask(server, name)
        lines = server.http.get("/metrics").text.splitlines()
    assert {
        'specrouter:generation_tokens_total{model="big"} 12.0',
        'specrouter:generation_tokens_total{model="far"} 24.0',
        'specrouter:model_loaded{model="far"} 1.0',
        'specrouter:model_loaded{model="near"} 0.0',
    } <= set(lines)

"""The prefix cache outlasts eviction and a restart, and changes no bit of an answer."""

import json
import random
import shutil
import signal
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from specrouter import SpecRouter
from specrouter.backends.native import _core, saving
from specrouter.backends.opening import open_pool
from specrouter.errors import SetupError
from specrouter.intake.checks import build_request
from specrouter.kv.disk import state
from specrouter.kv.disk.folder import Folder
from specrouter.memo import Memo
from specrouter.models.pool_file import read_pool
from tests import heads, tiny
from tests.live import eventually, serve_process

PROMPT = np.random.default_rng(1).integers(2, tiny.VOCABULARY, size=600).tolist()
SIZE = 100_000_000
KINDS = ["llama3", "gemma4", "mistral", "qwen3_5"]  # No window, some, only windows, and states.
CHAINS = [["big"], ["big-int4", "big"], ["ngram", "far", "near", "big"]]
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    @cache
    def pool_of(kind, kv_dtype="auto"):
        big = tiny.family(kind, max_position_embeddings=1024)
        folder = tiny.write_pools(tmp_path_factory.mktemp(kind), big)
        spec = read_pool(folder / "tiny.toml")
        pool = open_pool(spec, threads=1, kv_memory=64 << 20, kv_dtype=kv_dtype)
        assert ("big" in pool.local_limits) == (kind != "llama3")
        return pool

    return pool_of


@pytest.fixture
def page_by_page(monkeypatch):
    monkeypatch.setattr(state, "_PIECE_S", -1)


@contextmanager
def started(pool, folder, size=SIZE, **options):
    """An engine whose memory holds nothing of an earlier one's."""
    stores = pool.models[pool.target].executor.stores
    bench = tiny.Bench(pool, state_dir=folder, disk_cache=size, **options)
    local = bench.cache.local.get(pool.target)
    counts = (local.pages.size, local.states.size) if local else (0, 0)
    for store, count in zip(
        (stores.global_, stores.local, stores.states), (99, *counts), strict=True
    ):
        for page in range(min(count, 99)):
            store.write(page, bytes(store.page_bytes))
    for states in pool.models[pool.target].executor.readers:
        states.stored[: 99 * 16] = 0
    yield bench
    bench.scheduler.close()
    bench.assert_no_leak()


def ask(pool, prompt, chain=None, **settings):
    usual = {"max_tokens": 20, "seed": 1, "temperature": 0.8, "ignore_eos": True, "logprobs": 2}
    speculation = {"chain": chain} if chain else "off"
    return build_request(pool, prompt, speculation=speculation, **usual | settings)


def bits(output):
    return output.token_ids, output.logprobs


def plainly(pool, prompt, **settings):
    return bits(*tiny.Bench(pool).run(ask(pool, prompt, **settings)))


def answer(pool, folder, prompt, chain=None, size=SIZE, **settings):
    with started(pool, folder, size) as bench:
        return bench.run(ask(pool, prompt, chain, **settings))[0]


def entries(folder):
    """The least recently used first."""
    return sorted((folder / "prefixes").glob("?" * 64), key=lambda file: file.stat().st_mtime_ns)


@every_kind
@pytest.mark.parametrize("chain", CHAINS, ids="+".join)
def test_a_restart_changes_no_bit_and_computes_little(pools, tmp_path, kind, chain):
    pool, prompt = pools(kind), PROMPT[:410]
    expected = plainly(pool, prompt, max_tokens=60)
    first, second = (answer(pool, tmp_path, prompt, chain, max_tokens=60) for _ in range(2))
    assert bits(first) == bits(second) == expected
    assert (first.cached_tokens, second.cached_tokens) == (0, 400)
    assert (second.metrics.drafted > 0) == (len(chain) > 1)

    next_turn = prompt + first.token_ids + PROMPT[-9:]
    expected, third = plainly(pool, next_turn), answer(pool, tmp_path, next_turn, chain)
    assert bits(third) == expected
    assert third.cached_tokens >= 432


def test_a_restart_changes_no_bit_of_an_eight_bit_cache(pools, tmp_path):
    pool = pools("gemma4", "int8")
    first, second = (answer(pool, tmp_path, PROMPT[:90], CHAINS[1]) for _ in range(2))
    assert bits(first) == bits(second) == plainly(pool, PROMPT[:90])
    assert second.cached_tokens == 80


@every_kind
def test_the_answer_does_rest_on_what_the_disk_holds(pools, tmp_path, kind):
    pool = pools(kind)
    first, folder = answer(pool, tmp_path, PROMPT[:90]), Folder(tmp_path / "prefixes", SIZE)
    for file in entries(tmp_path):
        folder.write(file.name, [bytes(file.stat().st_size - 64)])
    assert answer(pool, tmp_path, PROMPT[:90]).logprobs != first.logprobs


@every_kind
def test_whichever_entry_is_damaged_it_is_a_miss_and_is_saved_again(pools, tmp_path, kind):
    pool, cached = pools(kind), set()
    first = answer(pool, tmp_path, PROMPT[:90], max_tokens=3)
    for file in entries(tmp_path):
        whole = file.read_bytes()
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 64]))
        again = answer(pool, tmp_path, PROMPT[:90], max_tokens=3)
        assert bits(again) == bits(first)
        cached.add(again.cached_tokens)
        assert again.cached_tokens == 80 or file.read_bytes() == whole
    assert 0 in cached


@every_kind
def test_what_is_evicted_comes_back_from_the_disk(pools, tmp_path, kind):
    pool = pools(kind)
    with started(pool, tmp_path, pages=30, max_requests=1) as bench:
        [first] = bench.run(ask(pool, PROMPT[:410]))
        for start in (100, 150):
            bench.run(ask(pool, PROMPT[start : start + 450]))
        eventually(lambda: not bench.cache._writer._waiting)
        [again] = bench.run(ask(pool, PROMPT[:410]))
    assert bits(again) == bits(first)
    assert again.cached_tokens == 400


@every_kind
def test_what_a_request_holds_at_a_stop_is_saved(pools, tmp_path, kind):
    pool = pools(kind)
    with started(pool, tmp_path) as bench:
        bench.add(request := ask(pool, PROMPT[:50], max_tokens=500))
        for _ in range(70):
            bench.scheduler.run_round()
    text = PROMPT[:50] + bench.output(request).token_ids
    expected, resumed = plainly(pool, text), answer(pool, tmp_path, text)
    assert bits(resumed) == expected
    assert resumed.cached_tokens == 112


@every_kind
def test_a_stream_gets_a_token_in_every_round_of_anothers_reading(
    pools, tmp_path, kind, page_by_page
):
    pool = pools(kind)
    first = answer(pool, tmp_path, PROMPT[:410])
    with started(pool, tmp_path) as bench:
        bench.add(stream := ask(pool, PROMPT[-5:], max_tokens=60))
        bench.scheduler.run_round()
        bench.add(long := ask(pool, PROMPT[:410]))
        for _ in range(25):
            bench.scheduler.run_round()
        assert (len(bench.output(stream).token_ids), bench.heard[long]) == (26, [])
        bench.finish()
    assert bits(bench.output(long)) == bits(first)
    assert bench.output(long).cached_tokens == 400


@every_kind
@pytest.mark.parametrize("seed", range(2))
def test_no_bit_changes_amid_sharing_preemption_cancels_and_damage(
    pools, tmp_path, kind, seed, page_by_page
):
    pool, rng = pools(kind), random.Random(seed)
    prompts = [
        PROMPT[: rng.choice([40, 130, 330])] + PROMPT[-rng.randint(1, 60) :] for _ in range(5)
    ]
    expected, cached = [plainly(pool, prompt) for prompt in prompts], 0
    for _ in range(3):
        with started(pool, tmp_path, pages=45, max_requests=rng.choice([1, 3])) as bench:
            asked = {}
            for index in rng.choices(range(5), k=8):
                request = ask(pool, prompts[index], rng.choice(CHAINS), scope=rng.choice("ab"))
                asked[request] = index
                bench.add(request)
                for _ in range(rng.choice([0, 2, 12])):
                    bench.scheduler.run_round()
                if rng.random() < 0.15:
                    bench.scheduler.cancel({request})
                    del asked[request]
            bench.finish()
        for request, index in asked.items():
            assert bits(bench.output(request)) == expected[index]
            cached += bench.output(request).cached_tokens
        for file in rng.sample(sorted(entries(tmp_path)), 3):
            file.write_bytes(b"")
    assert cached


def test_a_prompt_larger_than_the_cache_leaves_its_start(pools, tmp_path):
    pool = pools("llama3")
    for prompt in (PROMPT[::-1], PROMPT):
        first = answer(pool, tmp_path, (prompt * 2)[:1000], size=1_000_000)
    Folder(tmp_path / "prefixes", 200_000).trim()
    kept = len(entries(tmp_path))
    again = answer(pool, tmp_path, (PROMPT * 2)[:1000])
    assert 0 < again.cached_tokens == 16 * kept < 500
    assert bits(again) == bits(first)


def test_entries_are_tied_to_their_scope(pools, tmp_path):
    pool = pools("llama3")
    outputs = [answer(pool, tmp_path, PROMPT[:90], scope=scope) for scope in ("a", "b", "", "a")]
    assert [output.cached_tokens for output in outputs] == [0, 0, 0, 80]


@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
def test_a_head_drafts_as_it_did_before_the_restart(tmp_path, kind):
    made = heads.KINDS[kind](tmp_path)
    pool = tiny.pool_of(made.target, made.head, threads=1, kv_memory=16 << 20)
    executor, seen = pool.models["head"].executor, []
    forward = executor.forward
    executor.forward = lambda spans: seen.append(forward(spans)) or seen[-1]

    def drafts():
        seen.clear()
        output = answer(pool, tmp_path, PROMPT[:90], ["head", pool.target])
        return output.cached_tokens, bits(output), np.concatenate(seen).tobytes()

    (before, *first), (after, *second) = drafts(), drafts()
    assert (before, after) == (0, 80)
    assert first == second and first[1]


def test_entries_are_tied_to_the_weights_and_the_kernels_but_not_to_a_path(
    folder, tmp_path, monkeypatch
):
    model, memo = shutil.copytree(folder / "big", tmp_path / "copy"), Memo(tmp_path / "memo")

    def identity(target, quantization="none", **options):
        (tmp_path / "pool.toml").write_text(
            f'[target]\nmodel = "{target}"\nquantization = "{quantization}"'
        )
        pool = open_pool(read_pool(tmp_path / "pool.toml"), kv_memory=1 << 20, **options)
        return saving.kv_bytes(pool, options.get("instruction_set"), memo).identity

    found = [identity(folder / "big", threads=2)]
    assert identity(model, threads=1) == found[0]
    found += [identity(model, "int8"), identity(model, kv_dtype="int8")]
    found += (identity(model, instruction_set=other) for other in _core.instruction_sets()[1:2])

    weights, config = model / "model.safetensors", model / "config.json"
    whole = weights.read_bytes()  # The lowest bit of one weight, which no sample includes.
    weights.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    shutil.copystat(folder / "big" / weights.name, weights)
    found.append(identity(model))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}))
    found.append(identity(model))
    (rebuilt := tmp_path / "core.so").write_bytes(b"another build")
    monkeypatch.setattr(_core, "__file__", str(rebuilt))
    found.append(identity(model))
    assert len(set(found)) == len(found)


def test_the_library_saves_nothing_unasked_and_two_routers_share_a_folder(folder, tmp_path):
    def router(**options):
        return SpecRouter(target=folder / "big", state_dir=tmp_path, **options)

    def generate(router, prompt):
        return router.generate(prompt, max_tokens=9, temperature=0)

    with router() as plain:
        expected = generate(plain, PROMPT[:90])
    assert not (tmp_path / "prefixes").exists()
    with router(disk_cache=SIZE) as staying:
        with router(disk_cache=SIZE) as leaving:
            assert generate(leaving, PROMPT[:90]).cached_tokens == 0
        output = generate(staying, PROMPT[:90])
    assert (output.token_ids, output.cached_tokens) == (expected.token_ids, 80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk_cache": 10}, "such as 10GB"),
        ({"disk_cache": -1}, "such as 10GB"),
        ({"disk_cache": "10GB"}, "number of bytes"),
        ({"disk_cache": SIZE, "prefix_cache": False}, "leave out --no-prefix-cache"),
        ({"disk_cache": SIZE, "backend": "torch"}, "needs the native back end"),
    ],
)
def test_what_cannot_work_is_refused(folder, tmp_path, options, message):
    with pytest.raises(SetupError, match=message):
        SpecRouter(target=folder / "big", state_dir=tmp_path, **options)


def test_a_server_keeps_each_keys_prefixes_across_ctrl_c_and_sigterm(folder, tmp_path):
    arguments = ["--target", str(folder / "big"), "--state-dir", str(tmp_path)]
    arguments += ["--disk-cache", "100MB", "--api-key", "one", "--api-key", "two"]
    SpecRouter(target=folder / "big", state_dir=tmp_path).close()  # Spares the servers its checks.
    # Nothing is written until the stop, so that is what must save it.
    held_back = """
from specrouter.kv.disk.writer import Writer
first = Writer._first
def at_the_stop(self):
    with self._changed:
        self._changed.wait_for(lambda: self._closing)
    return first(self)
Writer._first = at_the_stop
"""

    def complete(http, key, **more):
        body = {"prompt": PROMPT[:90], "temperature": 0, **more}
        reply = http.post("/v1/completions", json=body, headers={"x-api-key": key}).json()
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serve_process(*arguments, first=held_back) as (process, http):
        text, _ = complete(http, "one")
        process.send_signal(signal.SIGINT)
        process.wait(120)
    saved = len(entries(tmp_path))
    with serve_process(*arguments, first=held_back) as (_, http):
        assert complete(http, "two") == (text, 0)
        assert complete(http, "one", cache_salt="salt") == (text, 0)
        assert complete(http, "one") == (text, 80)
    assert len(entries(tmp_path)) == 3 * saved

"""One test for each kind of fault that users of other speculating servers have reported."""

import json
import threading
from itertools import accumulate

import numpy as np
import pytest

from specrouter import RequestError, SpecRouter
from specrouter.intake.checks import build_request
from tests import tiny

# The target as its own drafter is always accepted, so every step is a block of eight tokens.
BLOCKS = {"chain": ["twin", "big"], "lengths": [7]}
CHAIN = {"chain": ["far", "near", "big"], "lengths": [2, 5]}
USUAL = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": 2}


def answer(pool, speculation, prompt="abc", **settings):
    request = build_request(pool, prompt, speculation=speculation, **USUAL | settings)
    return tiny.Bench(pool).run(request)[0]


def same_as_off(pool, speculation, prompt="abc", **settings):
    on, off = (answer(pool, choice, prompt, **settings) for choice in (speculation, "off"))
    fields = ("text", "token_ids", "finish_reason", "logprobs")
    assert [getattr(on, field) for field in fields] == [getattr(off, field) for field in fields]
    return on


def test_01_speculation_that_would_be_slower_is_turned_off(pool):
    bench = tiny.Bench(pool)
    bench.profile.latencies["big"] = tiny.latency(100, 100)  # Each row costs a whole pass.
    [output] = bench.run(build_request(pool, "abc", **USUAL))
    assert (output.metrics.drafted, answer(pool, "auto").metrics.drafted > 0) == (0, True)


@pytest.mark.parametrize("temperature", [0, 1])
def test_02_neither_a_draft_nor_a_batch_changes_the_output(pool, temperature):
    settings = USUAL | {"temperature": temperature, "speculation": CHAIN}
    together = tiny.Bench(pool).run(
        *(build_request(pool, p, **settings) for p in ("xy", "abc", "z"))
    )
    assert together[1].token_ids == answer(pool, "off", temperature=temperature).token_ids


def test_03_the_verifier_uses_the_distribution_that_was_drafted_from(classical_pool):
    """With p = q, min(1, p/q) rejects only if a setting is applied to one side."""
    metrics = answer(classical_pool, BLOCKS, temperature=0.4, top_p=0.6, top_k=9).metrics.report()
    assert metrics["draft_acceptance_rate"] == 1


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_04_a_sliding_window_survives_rollbacks(tmp_path, backend):
    model = tiny.family("mistral", sliding_window=4)
    draft = tiny.save(tiny.blurred(model, 0.1, 1), tmp_path / "draft")
    pool = tiny.pool_of(tiny.save(model, tmp_path / "big"), draft, backend=backend)
    output = same_as_off(pool, {"chain": ["draft", "big"], "lengths": [8]}, logprobs=None)
    assert 0 < output.metrics.report()["draft_acceptance_rate"] < 0.5


@pytest.mark.parametrize("place", range(2, 10))
def test_05_a_stop_inside_a_block_ends_text_logprobs_and_count(pool, place):
    settings = {
        "guided_regex": "[!-~]+",
        "frequency_penalty": 2,
        "presence_penalty": 2,
        "min_tokens": 1,
    }
    whole = answer(pool, "off", **settings)
    for stop in (
        {"stop": whole.text[place - 1 : place + 1]},
        {"stop_token_ids": [whole.token_ids[place]]},
    ):
        cut = same_as_off(pool, BLOCKS, **settings | stop)
        assert (len(cut.token_ids), len(cut.logprobs), cut.finish_reason) == (
            place + 1,
            place + 1,
            "stop",
        )
        assert cut.text == whole.text[: place - ("stop" in stop)]


@pytest.mark.parametrize("most", range(3, 11))
def test_06_max_tokens_is_exact_and_an_earlier_stop_wins(pool, most):
    whole = same_as_off(pool, BLOCKS, max_tokens=most)
    assert (len(whole.token_ids), whole.finish_reason) == (most, "length")
    for token in whole.token_ids[-2:]:
        assert answer(pool, BLOCKS, max_tokens=most, stop_token_ids=[token]).finish_reason == "stop"


@pytest.mark.parametrize("sizes", [(258, 320), (320, 258)])
def test_07_vocabularies_may_be_padded_differently_under_a_grammar_too(tmp_path, sizes):
    for name, size in zip(("big", "draft"), sizes, strict=True):
        model = tiny.model()
        model.resize_token_embeddings(size, mean_resizing=False)
        tiny.save(model, tmp_path / name)
    pool = tiny.pool_of(tmp_path / "big", tmp_path / "draft", backend="torch")
    for shape in ({}, {"guided_regex": "[a-z]{30}"}):
        assert same_as_off(
            pool, {"chain": ["draft", "big"]}, logprobs=None, **shape
        ).metrics.drafted


def test_08_a_draft_with_a_shorter_context_drops_out(folder, tmp_path):
    short = tiny.save(tiny.model("gpt2", max_position_embeddings=64), tmp_path / "short")
    output = same_as_off(
        tiny.pool_of(folder / "big", short), {"chain": ["short", "big"]}, max_tokens=99
    )
    assert output.metrics.chains.keys() == {("short", "big"), ("big",)}


@pytest.mark.parametrize(
    "setting",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 3},
        {"min_p": 0.5},
        {"logit_bias": {9: 5}},
    ],
)
def test_09_each_setting_acts_at_speculated_positions_on_fresh_history(pool, setting):
    output = same_as_off(pool, BLOCKS, max_tokens=80, **setting)
    assert output.token_ids != answer(pool, BLOCKS, max_tokens=80).token_ids
    assert output.metrics.report()["draft_acceptance_rate"] == 1


def test_10_logprobs_are_the_targets_and_always_finite(pool, monkeypatch):
    executor = pool.models["big"].executor
    banned = np.where(np.arange(tiny.VOCABULARY) == 9, -np.inf, 0).astype(np.float32)
    monkeypatch.setattr(
        executor, "forward", lambda spans, run=executor.forward: run(spans) + banned
    )
    output = same_as_off(pool, CHAIN, [5, 9], prompt_logprobs=0)
    assert len(output.logprobs) == 40 and all(logprob.value < 0 for logprob in output.logprobs)
    assert json.dumps(output.prompt_logprobs, allow_nan=False) == "[[9, -9999.0, []]]"


def test_11_a_grammar_rolls_back_with_rejected_tokens(pool):
    pair = {
        "type": "array",
        "items": {"enum": [1, 12, "a", "ab", None, []]},
        "minItems": 1,
        "maxItems": 3,
    }
    schema = {"type": "array", "items": pair, "minItems": 9, "maxItems": 12}
    output = same_as_off(
        pool,
        CHAIN | {"chain": ["ngram", "big-2-layers", "big"]},
        guided_json=schema,
        max_tokens=400,
    )
    assert len(json.loads(output.text)) >= 9
    assert output.metrics.report()["draft_acceptance_rate"] < 0.9


def test_12_a_stream_loses_no_token_and_splits_no_character(pool):
    bench, text = tiny.Bench(pool), "€😀é" * 4
    request = build_request(pool, "abc", speculation=BLOCKS, guided_choice=[text])
    assert bench.run(request)[0].text == text
    pieces = bench.heard[request]
    assert max(len(piece.token_ids) for piece in pieces) == 8
    sent = accumulate(len(piece.token_ids) for piece in pieces)
    for count, so_far in zip(sent, accumulate(piece.text for piece in pieces), strict=True):
        assert so_far == text.encode()[:count].decode(errors="ignore")


def test_13_a_reader_that_leaves_stops_its_generation(folder):
    """`test_openai.py` holds the same through HTTP."""
    with SpecRouter(target=folder / "big") as router:
        executor, passes = router.pool.models["big"].executor, []
        go_on = threading.Semaphore(1)
        executor.forward = lambda s, run=executor.forward: (
            go_on.acquire() and (passes.append(s) or run(s))
        )
        stream = router.stream("abc", max_tokens=400, ignore_eos=True, speculation="off")
        next(stream)
        stream.close()
        go_on.release(500)
        assert not router.engine.call(lambda control: sum(control.occupancy()[:2])).result()
        assert len(passes) <= 2


@pytest.mark.parametrize("prompt", ["", [], [258], [-1], [2**70], [1.5], "a" * 600])
def test_14_a_bad_prompt_never_reaches_the_engine(pool, prompt):
    with pytest.raises(RequestError):
        build_request(pool, prompt)


def test_10_logprobs_come_before_temperature_penalties_and_filters(pool):
    settings = {"temperature": 0.5, "top_k": 3, "frequency_penalty": 1, "logit_bias": {9: 4}}
    output = answer(pool, CHAIN, [5], **settings)
    scored = answer(pool, "off", [5, *output.token_ids], max_tokens=0, prompt_logprobs=2)
    assert output.logprobs == scored.prompt_logprobs

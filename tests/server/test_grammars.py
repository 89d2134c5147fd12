"""A grammar's work is bounded, and its failure is its own request's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest

from specrouter import EngineError, RequestError, SpecRouter
from specrouter.intake import grammar_trial
from specrouter.intake.checks import build_request
from specrouter.sampling import draws
from tests import tiny
from tests.live import eventually


def heavy(name):
    """Under the limit on size, and slow to compile."""
    return {"prompt": "a", "guided_json": {"properties": {f"{name}{i}": {} for i in range(16000)}}}


def trials():
    def is_trial(child):
        try:
            return grammar_trial.__file__ in child.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_trial, psutil.Process().children()))


def test_ten_thousand_choices_are_served(http):
    choices = [f"category number {i * 7919} of the catalogue" for i in range(10_000)]
    body = {"prompt": "a", "guided_choice": choices, "max_tokens": 60}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] in choices


@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_an_answer_that_exhausts_its_grammar_is_a_400_and_harms_no_later_one(speculation, serving):
    body = {"prompt": "Once", "guided_regex": r"(\w+ ?){1,450}", "temperature": 0}
    body["speculation"] = speculation
    with (
        SpecRouter(target="HuggingFaceTB/SmolLM2-135M-Instruct") as router,
        serving(router=router) as http,
    ):
        before, failed, after = (
            http.post("/v1/completions", json=body | {"max_tokens": most, "min_tokens": most})
            for most in (3, 200, 3)
        )
    assert (failed.status_code, failed.json()["error"]["param"]) == (400, "guided_regex")
    assert after.json()["choices"] == before.json()["choices"]


@pytest.mark.parametrize(("every_row", "used"), [(False, ("near", "big")), (True, ("big",))])
def test_a_grammar_that_fails_on_a_draft_fails_only_if_the_target_goes_there(
    pool, monkeypatch, every_row, used
):
    if every_row:  # As on a GPU, where rows past a rejection are sampled too.
        monkeypatch.setattr(draws, "_is_lazy", lambda _: False)
    [b], executor = pool.tokenizer.encode("b"), pool.models["near"].executor
    lure = 500 * (np.arange(tiny.VOCABULARY, dtype=np.float32) == b)
    monkeypatch.setattr(executor, "forward", lambda spans, run=executor.forward: run(spans) + lure)

    def answer(speculation, bias):
        settings = {"guided_regex": "[c-z]{3}(b{20000}|[c-z]{20})", "logit_bias": {b: bias}}
        request = build_request(pool, "q", speculation=speculation, seed=0, **settings)
        return tiny.Bench(pool).run(request)[0]

    chain = {"chain": ["near", "big"], "lengths": [5]}
    lured = answer(chain, -100)
    assert (lured.text, list(lured.metrics.chains)) == (answer("off", -100).text, [used])
    for speculation in (chain, "off"):
        with pytest.raises(RequestError, match="too complex"):
            answer(speculation, 100)


def test_heavy_schemas_are_refused_and_block_no_other_request(http):
    light = {"prompt": "a", "guided_choice": ["b"]}
    http.post("/v1/completions", json=light)
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(http.post, "/v1/completions", json=heavy(n)) for n in "abc"]
        eventually(lambda: len(trials()) == 2)
        for body in ({"prompt": "a"}, light):
            assert http.post("/v1/completions", json=body).status_code == 200
        assert not waiting[0].done() or not waiting[1].done() or not waiting[2].done()
    for future in waiting:
        assert "to compile; simplify it" in future.result().json()["error"]["message"]


@pytest.mark.parametrize("cause", ["client", "time", "shutdown"])
def test_compiling_ends_with_its_request(serving, folder, monkeypatch, tmp_path, cause):
    (endless := tmp_path / "trial.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(grammar_trial, "__file__", str(endless))
    body = json.dumps({"prompt": "a", "guided_regex": cause})
    with (
        SpecRouter(target=folder / "big") as router,
        serving(router=router, request_timeout=2 if cause == "time" else 600) as http,
    ):
        connection = HTTPConnection(http.base_url.host, http.base_url.port)
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        eventually(trials)
        if cause == "shutdown":
            threading.Thread(target=router.engine.stop, args=[EngineError("stopping")]).start()
        if cause != "client":
            assert connection.getresponse().status == (504 if cause == "time" else 500)
        connection.close()
        eventually(lambda: not trials(), 30)

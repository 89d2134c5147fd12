"""The routes and fields that llama.cpp's clients use. `/infill` is in test_spellings.py."""

import json

import pytest

GO = {"prompt": "Go", "temperature": 0, "ignore_eos": True}


def test_a_completion_is_the_same_as_openais_whole_or_streamed(http):
    [choice] = http.post("/v1/completions", json=GO | {"max_tokens": 9}).json()["choices"]
    body = GO | {"n_predict": 9, "cache_prompt": True, "samplers": ["top_k"]}
    ids = http.post("/tokenize", json={"content": "Go"}).json()["tokens"]
    for prompt in ("Go", ids):
        whole = http.post("/completion", json=body | {"prompt": prompt}).json()
        assert whole["content"] == choice["text"]
        assert (whole["stop_type"], whole["tokens_predicted"]) == ("limit", 9)
        assert whole["warnings"] == ["samplers has no effect here"]
    lines = http.post("/completion", json=body | {"stream": True}).text.split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(chunk["content"] for chunk in chunks) == choice["text"]
    assert [chunk["stop"] for chunk in chunks[-2:]] == [False, True]


def test_a_completion_may_be_of_no_tokens(http):
    reply = http.post("/completion", json=GO | {"n_predict": 0}).json()
    assert (reply["content"], reply["tokens_predicted"], reply["stop_type"]) == ("", 0, "limit")


@pytest.mark.parametrize("prompt", [None, "", ["a", "b"], [1, "b"], [10**6], {"a": 1}], ids=str)
def test_a_completion_takes_one_prompt_of_text_or_of_ids(http, prompt):
    reply = http.post("/completion", json={"prompt": prompt})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")


def test_penalties_see_only_the_last_n_tokens(http):
    def tokens(**settings):
        # Only a penalty of 2 takes the lead from 70, and only for as long as it is seen.
        body = GO | {"n_predict": 7, "logit_bias": [[70, 100], [71, 80], [72, 65]], **settings}
        return http.post("/completion", json=body).json()["tokens"]

    assert tokens(repeat_penalty=2, repeat_last_n=0) == tokens() == [70] * 7
    assert tokens(repeat_penalty=2, repeat_last_n=1) == [70, 71] * 3 + [70]
    assert tokens(repeat_penalty=2, repeat_last_n=2) == [70, 71, 72] * 2 + [70]
    assert tokens(repeat_penalty=2, repeat_last_n=-1) == [70, 71, 72] + [70] * 4


def test_props_has_the_context_the_defaults_and_the_template(chatty):
    props = chatty.http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"]) == (2048, 0.6)
    assert "<|im_start|>" in props["chat_template"] and props["model_alias"] == "alias"


def test_the_tokenizers_routes_take_llama_cpps_fields(chatty):
    def tokens(**options):
        body = {"content": "é<think>", **options}
        return chatty.http.post("/tokenize", json=body).json()["tokens"]

    assert [token["piece"] for token in tokens(with_pieces=True)] == [[0xC3], [0xA9], "<think>"]
    assert len(tokens(parse_special=False)) == len("é<think>".encode())
    for ids in (tokens(), tokens(parse_special=False)):
        assert chatty.http.post("/detokenize", json={"tokens": ids}).json()["content"] == "é<think>"

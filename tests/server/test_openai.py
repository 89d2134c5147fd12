import json
from http.client import HTTPConnection

import pytest

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAIN = {"chain": ["far", "near", "big"], "lengths": [2, 4]}
GOOD = {"prompt": "abc", "max_tokens": 30, "seed": 3, "ignore_eos": True}


def test_a_streamed_chat_equals_the_whole_answer_with_speculation_off(client):
    common = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 40, "seed": 1}
    extra = {"return_token_ids": True, "ignore_eos": True}
    whole = client.chat.completions.create(**common, extra_body=extra | {"speculation": "off"})
    *chunks, last = client.chat.completions.create(
        **common,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=extra | {"speculation": CHAIN},
    )
    [choice], deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(d.delta.content for d in deltas) == choice.message.content
    assert [token for d in deltas for token in d.token_ids] == choice.token_ids
    assert [d.delta.role for d in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [d.finish_reason for d in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 16
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (25, 40)

    assert whole.metrics["speculative_decoding"]["chains"] == [{"chain": ["big"], "steps": 39}]
    metrics = last.metrics["speculative_decoding"]
    assert metrics["chains"] == [{"chain": CHAIN["chain"], "steps": len(deltas) - 1}]
    assert metrics["num_accepted_draft_tokens"] == 40 - len(deltas) > 0
    assert sum(metrics["acceptance_histogram"]) == metrics["num_spec_steps"]


def test_completions_number_their_choices_prompt_by_prompt(client, router):
    def texts(prompt, **more):
        reply = client.completions.create(
            model="alias", prompt=prompt, seed=5, extra_body={"ignore_eos": True}, **more
        )
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        assert reply.usage.completion_tokens == 16 * len(reply.choices)
        return [choice.text for choice in reply.choices]

    four = texts(["ab", "cd"], n=2)
    assert len(set(four)) == 4
    assert four[::2] == texts("ab") + texts(router.pool.tokenizer.encode("cd", 9))


def test_a_stream_is_server_sent_events_whose_last_chunk_has_the_metrics(http):
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    response = http.post("/v1/completions", json=GOOD | options)
    *events, done, rest = response.text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (response.headers["content-type"], done, rest) == (
        "text/event-stream",
        "data: [DONE]",
        "",
    )
    assert ["metrics" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1]["usage"]["completion_tokens"] == 30
    whole = http.post("/v1/completions", json=GOOD).json()
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]


def test_nulls_unknown_fields_text_parts_and_no_tokens_are_accepted(http):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}]
    extras = {"stop": None, "n": None, "logprobs": False, "colour": '\\"[{' * 99, "max_tokens": 0}
    reply = http.post("/v1/chat/completions", json={"messages": parts, **extras}).json()
    counts = {"prompt_tokens": 25, "completion_tokens": 0, "total_tokens": 25}
    assert reply["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_prediction_is_counted_in_usage(client):
    common = {"model": "tiny", "messages": MESSAGES, "max_tokens": 30, "logit_bias": {"70": 100}}
    text = client.chat.completions.create(**common).choices[0].message.content
    reply = client.chat.completions.create(
        **common,
        prediction={"type": "content", "content": text},
        extra_body={"speculation": {"chain": ["prediction", "big"], "lengths": [32]}},
    )
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (29, 0)


def test_models_and_health(client, http, folder):
    models = client.models.list().data
    assert [model.id for model in models] == ["alias", str(folder / "big"), "tiny"]
    assert (models[0].root, models[0].max_model_len) == (str(folder / "big"), 512)
    assert http.get("/health").status_code == 200
    assert http.get("/openapi.json").status_code == 200


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [[1], []]},
        {"prompt": [258]},
        {"prompt": [-1]},
        {"prompt": [1, "a"]},
        {"prompt": "\ud800"},
        {"prompt": None},
        {"max_tokens": -2},
        {"max_tokens": "many"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"min_p": float("inf")},
        {"seed": 10**30},
        {"n": 0},
        {"logit_bias": {"258": 1}},
        {"logit_bias": {"\ud800": 1}},
        {"logit_bias": {"1": 1000}},
        {"stop": ["a"] * 65},
        {"stop_token_ids": list(range(258))},
        {"logprobs": 21},
        {"suffix": "x"},
        {"add_generation_prompt": False},
        {"stop_token_ids": [1] * 1025},
        {"tools": [{"type": "function"}]},
        {"logit_bias": dict.fromkeys(range(20000), 0)},
        {"guided_regex": "(a"},
        {"guided_regex": "a\\"},
        {"guided_regex": "\ud800"},
        {"guided_regex": "a", "guided_choice": ["a"]},
        {"guided_choice": []},
        {"guided_choice": ["a"] * 40_000},
        {"guided_regex": "ab" * 10_000},
        {"prompt": "a" * 400, "n": 200, "echo": True, "logprobs": 20},
        {"guided_json": "{"},
        {"guided_json": {"type": "colour"}},
        {"guided_json": {"$ref": "#/nowhere"}},
        {"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"guided_json": {"description": "x" * 300_000}},
        {"response_format": {"type": "json_schema"}},
        {"speculation": "fast"},
        {"speculation": {"chain": []}},
        {"speculation": {"chain": [["near"], "big"]}},
        {"speculation": {"chain": ["near"]}},
        {"speculation": {"chain": ["near", "far", "big"]}},
        {"speculation": {"chain": ["near", "near", "big"]}},
        {"speculation": {"chain": ["ngram", "prediction", "big"]}},
        {"speculation": {"chain": ["near", "big"], "lengths": [0]}},
        {"speculation": {"chain": ["near", "big"], "lengths": [33]}},
        {"speculation": {"chain": ["near", "big"], "lengths": [1, 1]}},
    ],
    ids=lambda change: ascii(change)[:50],
)
def test_a_bad_field_is_a_400_that_names_it(http, change):
    response = http.post(
        "/v1/completions",
        content=json.dumps(GOOD | change),
        headers={"content-type": "application/json"},
    )
    assert response.status_code == 400
    assert response.json()["error"]["param"] in change
    assert response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("{", 400, None),
        ("[]", 400, None),
        ("[" * 100_000, 400, None),
        (b'{"messages": "\xff"}', 400, None),
        ({"messages": []}, 400, None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, None),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "x"}}, 400, None),
        ({"messages": MESSAGES * 99, "max_tokens": 500}, 400, "context_length_exceeded"),
        ({"messages": MESSAGES, "model": "other"}, 404, "model_not_found"),
        (" " * (9 << 20), 413, None),
        ({"messages": MESSAGES, "x": json.loads("[" * 64 + "]" * 64)}, 400, None),
        ({"messages": MESSAGES, "x": [[]] * 100_000}, 400, None),
        (
            {"messages": [{"role": "user", "content": "a" * 7_000_000}]},
            400,
            "context_length_exceeded",
        ),
        ({"messages": MESSAGES, "x": dict.fromkeys(range(70_000))}, 400, None),
        ({"messages": MESSAGES, "x": [0] * 1_100_000}, 400, None),
        ({"messages": MESSAGES * 4097}, 400, None),
        ({"messages": MESSAGES, "top_logprobs": 2}, 400, None),
        ({"messages": MESSAGES, "tool_choice": "required"}, 400, None),
    ],
    ids=range(18),
)
def test_a_bad_body_gets_openais_error_object(http, body, status, code):
    content = json.dumps(body) if isinstance(body, dict) else body
    response = http.post(
        "/v1/chat/completions", content=content, headers={"content-type": "application/json"}
    )
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code)
    assert error.keys() == {"message", "type", "param", "code"}


def test_a_bad_request_does_not_disturb_a_running_stream(http, held):
    with http.stream("POST", "/v1/completions", json=GOOD | {"stream": True}) as response:
        lines = response.iter_lines()
        first = next(lines)
        assert http.post("/v1/completions", json={"prompt": [999]}).status_code == 400
        assert http.get("/health").status_code == 200
        held.set()
        chunks = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
    whole = http.post("/v1/completions", json=GOOD).json()
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(http, router, held, stream):
    def eventually(running):
        states = (
            router.engine.call(lambda control: sum(control.occupancy()[:2])).result()
            or held.wait(0.01)
            for _ in range(1000)
        )
        return running in states

    body = json.dumps(GOOD | {"stream": stream})
    connection = HTTPConnection(http.base_url.host, http.base_url.port)
    connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    assert eventually(running=True)
    connection.close()
    assert eventually(running=False)


def test_a_failure_is_an_error_object_in_a_stream_too(http, router, monkeypatch):
    executor = router.pool.models["big"].executor
    forward = executor.forward
    monkeypatch.setattr(executor, "forward", lambda s: 1 / 0 if s[0].tokens[1:] else forward(s))
    whole = http.post("/v1/completions", json=GOOD)
    event = http.post("/v1/completions", json=GOOD | {"stream": True}).text.split("\n\n")[0]
    assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
    assert json.loads(event[6:]) == whole.json()

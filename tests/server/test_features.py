"""Each feature, through the official client."""

import asyncio
import json
import re
import shutil

import numpy as np
import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter import SpecRouter
from specrouter.chat.formats import generic
from specrouter.intake.checks import build_request
from tests import tiny
from tests.server.trip_tools import MESSAGES, SCHEMA, TOOLS

CHAIN = {"chain": ["far", "near", "big"], "lengths": [2, 4]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
FEATURES = {
    "n": 2,
    "stop": ["e", "X0"],
    "top_p": 0.8,
    "presence_penalty": 0.7,
    "frequency_penalty": 0.4,
    "logit_bias": {"70": 3},
    "top_k": 20,
    "min_p": 0.05,
    "repetition_penalty": 1.3,
    "min_tokens": 6,
    "ignore_eos": True,
    "stop_token_ids": [71, 72],
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "prediction": {"type": "content", "content": '{"city": "Oslo"'},
}
SHAPES = [
    {},
    {"response_format": FORMAT},
    {"response_format": {"type": "json_object"}},
    {"guided_json": SCHEMA},
    {"guided_regex": "[a-z/é]{3,20}\n!"},
    {"guided_choice": ["red", "green", "grey"]},
]
CHAT_SHAPES = [
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    {"tools": TOOLS, "response_format": FORMAT},
    {"chat_template_kwargs": {"speaker": "robot"}},
]
common = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0.8]), "seed": st.integers(0, 99)},
    optional={name: st.just(value) for name, value in FEATURES.items()},
)
bodies = st.one_of(
    st.tuples(
        common,
        st.sampled_from(SHAPES),
        st.fixed_dictionaries(
            {"prompt": st.sampled_from(["né", ["a", "bc"], [5, 6, 7]])},
            optional={"echo": st.just(True), "logprobs": st.integers(0, 3)},
        ),
    ),
    st.tuples(
        common,
        st.sampled_from(SHAPES + CHAT_SHAPES),
        st.sampled_from(
            [{"messages": MESSAGES, "logprobs": True, "top_logprobs": 2}, {"messages": MESSAGES}]
        ),
    ),
).map(lambda parts: parts[0] | parts[1] | parts[2] | {"max_tokens": 60, "return_token_ids": True})


@pytest.fixture(scope="module")
def roomy(serving, folder, tmp_path_factory):
    """The same pool, with a context that holds the description of tools."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("roomy") / "models")
    for path in copy.glob("*/config.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 2048})
        )
    with (
        SpecRouter(copy / "tiny.toml") as router,
        serving(router=router) as http,
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as client,
    ):
        yield client


def fold(whole, piece):
    """Joins chunks as a client does."""
    for key, value in piece.items():
        key = "message" if key == "delta" else key
        if key == "tool_calls":
            for call in value:
                calls = whole.setdefault(key, [])
                calls += [{}] * (call["index"] + 1 - len(calls))
                fold(calls[call.pop("index")], call)
        elif isinstance(value, dict):
            fold(whole.setdefault(key, {}), value)
        elif key != "id" and value not in (None, ""):
            joins = key in whole and isinstance(value, str | list)
            whole[key] = whole[key] + value if joins else value
    return whole


def choices_of(replies):
    found = {}
    for choice in (choice for reply in replies for choice in reply.to_dict()["choices"]):
        for index, call in enumerate(choice.get("message", {}).get("tool_calls", ())):
            call["index"] = index
        fold(found.setdefault(choice["index"], {}), choice)
    return found


def ask(client, body, **more):
    route, key = (
        (client.completions, "prompt")
        if "prompt" in body
        else (client.chat.completions, "messages")
    )
    return route.create(model="tiny", **{key: body[key]}, extra_body=body, **more)


@settings(max_examples=60)
@given(bodies)
def test_every_feature_gives_one_answer_off_or_on_streamed_or_whole_sync_or_async(roomy, body):
    async def streamed():
        async with openai.AsyncOpenAI(base_url=roomy.base_url, api_key="none") as other:
            return [
                chunk
                async for chunk in await ask(other, body | {"speculation": CHAIN}, stream=True)
            ]

    off, auto = (ask(roomy, body | {"speculation": choice}) for choice in ("off", "auto"))
    assert choices_of([auto]) == choices_of([off]) == choices_of(asyncio.run(streamed()))
    assert auto.usage.total_tokens == off.usage.total_tokens


def test_echo_scores_a_prompt_as_transformers_does(client):
    prompt = np.random.default_rng(0).integers(2, tiny.VOCABULARY, size=300).tolist()
    reply = ask(
        client, {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    )
    got = reply.choices[0].logprobs
    expected = tiny.model()(torch.tensor([prompt])).logits[0].detach().log_softmax(-1)
    assert (got.token_logprobs[0], got.top_logprobs[0], len(got.tokens)) == (None, None, 301)
    np.testing.assert_allclose(
        got.token_logprobs[1:-1], expected[range(299), prompt[1:]], atol=0.02
    )
    np.testing.assert_allclose(
        [max(t.values()) for t in got.top_logprobs[1:]], expected.amax(-1), atol=0.02
    )
    entries = zip(got.tokens[1:], got.token_logprobs[1:], got.top_logprobs[1:], strict=True)
    assert all(top[token] == value for token, value, top in entries)

    only = ask(client, {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0})
    assert only.choices[0].logprobs.token_logprobs == got.token_logprobs[:-1]
    assert only.usage.completion_tokens == 0


def test_part_of_a_character_is_spelt_as_bytes_and_an_end_token_has_an_entry(client):
    ending = {"logit_bias": {str(tiny.END): 100}, "max_tokens": 5}
    [choice] = ask(client, {"prompt": "a€b", "echo": True, "logprobs": 0} | ending).choices
    assert (choice.text, choice.finish_reason) == ("a€b", "stop")
    assert choice.logprobs.tokens == ["a", r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "b", "</s>"]
    assert choice.logprobs.text_offset == [0, 1, 1, 1, 2, 3]


def test_chat_logprobs_carry_the_answers_bytes_and_their_alternatives(client):
    body = {"messages": MESSAGES, "guided_regex": "é€[a-z]{4}"}
    [choice] = ask(client, body, logprobs=True, top_logprobs=20).choices
    *entries, end = choice.logprobs.content
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content
    )
    assert end.token == "</s>"
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert (len(values), values) == (20, sorted(values, reverse=True))
        assert entry.logprob <= values[0] < 0


@pytest.mark.parametrize("seed", range(4))
def test_answers_keep_to_their_grammar(client, seed):
    def text(**shape):
        [choice] = ask(
            client, {"messages": MESSAGES, "seed": seed, "max_tokens": 99} | shape
        ).choices
        assert choice.finish_reason == "stop"
        return choice.message.content

    for shape in (
        {"response_format": FORMAT},
        {"guided_json": json.dumps(SCHEMA), "ignore_eos": True},
    ):
        written = json.dumps(json.loads(text(**shape)), ensure_ascii=False)
        assert re.fullmatch(r'{"city": "(Oslo|Zürich)", "days": [1-9]}', written)
    assert re.fullmatch(r"a/b\n\d{2,4}", text(guided_regex="a/b\n[0-9]{2,4}"))
    assert len(text(guided_regex="[0-9]{2,4}", min_tokens=50)) == 4
    assert text(guided_choice=['say "hi"', "é|\\"]) in ('say "hi"', "é|\\")
    assert isinstance(
        json.loads(text(response_format={"type": "json_object"}, logit_bias={"94": 100, "3": 50})),
        dict,
    )


@pytest.mark.parametrize("drafter", ["near", "ngram"])
def test_tokens_that_a_grammar_forces_need_no_draft(client, router, monkeypatch, drafter):
    executor, passes = router.pool.models["near"].executor, []
    monkeypatch.setattr(
        executor, "forward", lambda s, run=executor.forward: passes.append(s) or run(s)
    )
    body = {"prompt": "a", "guided_choice": ["one long and certain answer"], "max_tokens": 27}
    reply = ask(client, body | {"speculation": {"chain": [drafter, "big"], "lengths": [32]}})
    assert reply.metrics["speculative_decoding"]["chains"][0]["steps"] == 1
    assert not passes


def test_tool_choice_is_enforced_and_results_go_back_in(roomy):
    body = {"messages": MESSAGES, "tools": TOOLS, "seed": 1, "max_tokens": 99}
    [choice] = ask(
        roomy, body, tool_choice={"type": "function", "function": {"name": "weather"}}
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    [one] = ask(roomy, body, tool_choice="required", parallel_tool_calls=False).choices
    assert len(one.message.tool_calls) == 1

    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    turns = [*MESSAGES, choice.message.to_dict(), result]
    reply = ask(roomy, {"messages": turns, "max_tokens": 0})
    calls = [{"name": "weather", "arguments": json.loads(call.function.arguments)}]
    written = f"<tool_call>{json.dumps(calls, ensure_ascii=False)}</tool_call>"
    plain = [
        *MESSAGES,
        {"role": "assistant", "content": written},
        {"role": "user", "content": generic.report(["rain"])},
    ]
    assert reply.usage == ask(roomy, {"messages": plain, "max_tokens": 0}).usage


def test_reasoning_comes_back_apart_from_content(client):
    [choice] = ask(
        client, {"messages": MESSAGES, "guided_choice": ["<think>\nhm</think>\n\nYes"]}
    ).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", "Yes")


def test_a_grammar_waits_for_reasoning_that_the_prompt_opened(router):
    prompt = router.pool.tokenizer.encode("Q <think>\n", 99)
    pool, answer = router.pool, "hm</think>\nYes"
    request = build_request(pool, prompt, guided_choice=["Yes"])
    matcher = request.grammar.matchers[0]
    assert matcher.consume_tokens(pool.tokenizer.encode(answer, 99)) and matcher.is_accepting()
    assert not request.grammar.matchers[1].consume_tokens(pool.tokenizer.encode("</think>No", 99))


def test_the_tokenizer_routes(http, client):
    reply = http.post("/tokenize", json={"prompt": "né</s>"}).json()
    assert (reply["count"], reply["max_model_len"]) == (4, 512)
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"] == "né</s>"
    assert http.post("/tokenize", json={"messages": MESSAGES}).json()["count"] == 25
    assert http.post("/detokenize", json={"tokens": [258]}).status_code == 400
    assert http.post("/tokenize", json={"prompt": "a" * 300_000}).status_code == 400
    assert http.get("/tokenizer_info").json()["eos_token"] == "</s>"
    assert client.models.retrieve("tiny").id == "tiny"

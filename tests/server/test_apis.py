"""Chat, Responses and Messages through their official clients: one conversation, one answer."""

import json
from itertools import product

import anthropic
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from specrouter.server.access import Access
from tests.server.weather_call import CALL, FUNCTION, PARAMETERS, USER, saying


class Trip(pydantic.BaseModel):
    rain: bool


# Each of these three asks in its API's own terms, and returns (thinking, text, calls), the tokens
# of the prompt and of the answer, and the metrics. A turn is a text, or (thinking, city, result).


def by_chat(server, system, turns, extra, stream):
    messages = [{"role": "system", "content": system}] * bool(system)
    for index, turn in enumerate(turns):
        if isinstance(turn, str):
            messages.append({"role": ("user", "assistant")[index % 2], "content": turn})
            continue
        function = {"name": "weather", "arguments": json.dumps({"city": turn[1]})}
        call = {"id": "c", "type": "function", "function": function}
        messages.append({"role": "assistant", "reasoning": turn[0], "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "c", "content": turn[2]})
    tools = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]
    asked = {
        "model": "alias",
        "messages": messages,
        "tools": tools,
        "extra_body": extra,
    }
    if stream:
        chunks = list(
            server.openai.chat.completions.create(
                **asked, stream=True, stream_options={"include_usage": True}
            )
        )
        reply, parts = chunks[-1], [chunk.choices[0].delta for chunk in chunks[:-1]]
    else:
        reply = server.openai.chat.completions.create(**asked)
        parts = [reply.choices[0].message]
    calls = []
    for call in (call for part in parts for call in part.tool_calls or ()):
        calls += [""] * bool(call.id)
        calls[-1] += call.function.arguments
    thinking = "".join(getattr(part, "reasoning", "") for part in parts)
    answer = thinking, "".join(part.content or "" for part in parts), list(map(json.loads, calls))
    return answer, reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.metrics


def by_responses(server, system, turns, extra, stream):
    items = []
    for index, turn in enumerate(turns):
        if isinstance(turn, str):
            part = {"type": ("input_text", "output_text")[index % 2], "text": turn}
            items.append({"role": ("user", "assistant")[index % 2], "content": [part]})
            continue
        arguments = json.dumps({"city": turn[1]})
        items += [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": turn[0]}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c", "output": turn[2]},
        ]
    tools = [{"type": "function", **FUNCTION, "parameters": PARAMETERS}]
    asked = {"model": "alias", "instructions": system, "input": items, "tools": tools}
    reply = server.openai.responses.create(**asked, stream=stream, extra_body=extra)
    events = list(reply) if stream else []
    reply = events[-1].response if stream else reply
    texts = [
        item.arguments if item.type == "function_call" else item.content[0].text
        for item in reply.output
    ]
    if stream:
        deltas = [event for event in events if event.type.endswith(".delta")]
        assert texts == [
            "".join(e.delta for e in deltas if e.item_id == item.id) for item in reply.output
        ]
    thinking, text, calls = (
        [text for text, item in zip(texts, reply.output, strict=True) if item.type == kind]
        for kind in ("reasoning", "message", "function_call")
    )
    answer = "".join(thinking), "".join(text), list(map(json.loads, calls))
    return answer, reply.usage.input_tokens, reply.usage.output_tokens, reply.metrics


def by_messages(server, system, turns, extra, stream):
    messages = []
    for index, turn in enumerate(turns):
        if isinstance(turn, str):
            messages.append(
                {
                    "role": ("user", "assistant")[index % 2],
                    "content": [{"type": "text", "text": turn}],
                }
            )
            continue
        thought = {"type": "thinking", "thinking": turn[0], "signature": "s"}
        call = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": turn[1]}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": turn[2]}
        messages += [
            {"role": "assistant", "content": [thought, call]},
            {"role": "user", "content": [result]},
        ]
    tools = [FUNCTION | {"input_schema": PARAMETERS}]
    asked = {
        "model": "alias",
        "system": system,
        "messages": messages,
        "tools": tools,
        "max_tokens": extra["max_tokens"],
        "extra_body": extra,
    }
    if stream:
        with server.anthropic.messages.stream(**asked) as events:
            [metrics] = [event.metrics for event in events if event.type == "message_delta"]
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**asked)
        metrics = reply.metrics
    thinking, text, calls = (
        [getattr(block, field) for block in reply.content if block.type == kind]
        for kind, field in (("thinking", "thinking"), ("text", "text"), ("tool_use", "input"))
    )
    prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return ("".join(thinking), "".join(text), calls), prompt, reply.usage.output_tokens, metrics


texts = st.lists(st.sampled_from(["a", " é", "\n", "<think>", "😀", "<|im_end|>"]), max_size=4).map(
    "".join
)
conversations = st.one_of(
    st.tuples(texts),
    st.tuples(texts, texts, texts),
    st.tuples(texts, st.tuples(texts, texts, texts)),
)
scripts = st.tuples(
    st.sampled_from(["", "\n<think>\nIs it END?\n</think>\n\n"]),
    st.sampled_from(["", "Yes 😀\n", " a <tool b END c"]),
    st.sampled_from([CALL, "<tool_call>{}"]),
).map("".join)


@settings(max_examples=10)
@given(texts, conversations, st.none() | scripts, st.integers(1, 9), st.integers(0, 99))
def test_a_conversation_gives_one_answer_in_every_api_streamed_or_not_however_it_is_drafted(
    chatty, system, turns, script, length, seed
):
    extra = {"seed": seed, "top_k": 20, "stop": ["END"], **(saying(script) if script else {})}
    extra["max_tokens"] = 120 if script else 24
    drafted = {"chain": ["near", "big"], "lengths": [length]}
    found = []
    for ask, stream, speculation in product(
        (by_chat, by_responses, by_messages), (False, True), ("off", drafted)
    ):
        *result, metrics = ask(chatty, system, turns, extra | {"speculation": speculation}, stream)
        chains = [each["chain"] for each in metrics["speculative_decoding"]["chains"]]
        assert (["near", "big"] in chains) == (speculation != "off" and result[2] > 1)
        found.append(result)
    assert found == found[:1] * 12
    if script:
        thinking, text, calls = found[0][0]
        assert thinking == "Is it END?" * ("<think>" in script)
        assert calls == [{"city": "Zürich"}] * (CALL in script and " b END" not in script)
        assert "END" not in text


@pytest.mark.parametrize("stream", [False, True])
def test_responses_through_a_call_and_its_result(chatty, stream):
    def respond(**asked):
        asked |= {
            "model": "alias",
            "tools": [{"type": "function", **FUNCTION, "parameters": PARAMETERS, "strict": True}],
        }
        if not stream:
            return chatty.openai.responses.create(**asked)
        with chatty.openai.responses.stream(**asked) as events:
            return events.get_final_response()

    first = respond(
        input="Rain?",
        tool_choice={"type": "function", "name": "weather"},
        reasoning={"effort": "none"},
    )
    [call] = first.output
    assert (first.status, call.name, json.loads(call.arguments).keys()) == (
        "completed",
        "weather",
        {"city"},
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    asked = {"input": [USER, *first.output, result], "reasoning": {"effort": "none"}}
    second = respond(**asked, extra_body=saying("It is wet."))
    assert second.output_text == "It is wet."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 32
    counted = chatty.openai.responses.input_tokens.count(
        **asked, tools=[t.to_dict() for t in first.tools]
    )
    assert counted.input_tokens == second.usage.input_tokens > first.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_messages_through_a_call_and_its_result(chatty, stream):
    common = {
        "model": "alias",
        "tools": [FUNCTION | {"input_schema": PARAMETERS}],
        "thinking": {"type": "disabled"},
    }

    def send(**asked):
        asked |= {**common, "max_tokens": 4000}  # More than the context holds.
        if not stream:
            return chatty.anthropic.messages.create(**asked)
        with chatty.anthropic.messages.stream(**asked) as events:
            return events.get_final_message()

    first = send(messages=[USER], tool_choice={"type": "tool", "name": "weather"})
    [call] = first.content
    assert (first.stop_reason, call.name, call.input.keys()) == ("tool_use", "weather", {"city"})
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "wet"}],
    }
    turns = [
        USER,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = send(messages=turns, stop_sequences=["."], extra_body=saying("It is wet. So"))
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == (
        "It is wet",
        "stop_sequence",
        ".",
    )
    counted = chatty.anthropic.messages.count_tokens(messages=turns, **common).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_every_event_of_a_response_is_as_the_sdk_defines_it(chatty):
    tools = [{"type": "function", **FUNCTION, "parameters": PARAMETERS}]
    body = {
        "input": "Rain?",
        "tools": tools,
        "stream": True,
        **saying(f"<think>hm</think>So:{CALL}"),
    }
    *frames, rest = chatty.http.post("/v1/responses", json=body).text.split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in events]
    assert ([event["sequence_number"] for event in events], rest) == (list(range(len(events))), "")
    check = pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    final = Response.model_validate(list(map(check, events))[-1].response)
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call"]
    assert final.usage.output_tokens_details.reasoning_tokens == 3


def test_structured_output_through_each_sdks_parser(chatty):
    common = {"model": "alias", "extra_body": {"reasoning_effort": "none"}}
    parsed = [
        chatty.openai.responses.parse(input="a", text_format=Trip, **common).output_parsed,
        chatty.openai.chat.completions.parse(messages=[USER], response_format=Trip, **common)
        .choices[0]
        .message.parsed,
        chatty.anthropic.messages.parse(
            messages=[USER], output_format=Trip, max_tokens=99, **common
        ).parsed_output,
    ]
    assert all(isinstance(each, Trip) for each in parsed)


def test_an_answer_that_is_cut_says_by_what(chatty):
    endless = {"model": "alias", "extra_body": {"ignore_eos": True}}
    cut = chatty.openai.responses.create(input="a", max_output_tokens=3, **endless)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for text, most, reason in (
        ("a", 3, "max_tokens"),
        ("a" * 2020, 99, "model_context_window_exceeded"),
    ):
        messages = [{"role": "user", "content": text}]
        assert (
            chatty.anthropic.messages.create(
                messages=messages, max_tokens=most, **endless
            ).stop_reason
            == reason
        )


def test_a_last_message_of_the_assistants_is_continued_in_every_api(chatty):
    begun = {"role": "assistant", "content": "One, two,"}
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    tokens = chatty.http.post("/tokenize", json={"messages": [USER, begun], **flags}).json()[
        "tokens"
    ]
    assert chatty.router.pool.tokenizer.decode(tokens).endswith("One, two,")
    expected = chatty.router.generate(tokens, max_tokens=6).text
    chat, response, message = (
        chatty.http.post(f"/v1/{route}", json={"max_tokens": 6, **body}).json()
        for route, body in (
            ("chat/completions", {"messages": [USER, begun], **flags}),
            ("responses", {"input": [USER, begun | {"status": "incomplete"}]}),
            ("messages", {"messages": [USER, begun]}),
        )
    )
    assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == expected
    assert response["output"][0]["content"][0]["text"] == expected


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": []}, "input"),
        ({"input": "a" * 3000}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"input": [{"type": ["message"]}]}, "input"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"input": [USER, {"type": "compaction_trigger"}]}, "input"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
    ids=range(12),
)
def test_what_a_response_cannot_have_is_a_400_that_names_it(chatty, change, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chatty.openai.responses.create(model="alias", input="a", extra_body=change)
    assert caught.value.param == param


def test_a_stored_response_is_a_400(chatty):
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        chatty.openai.responses.retrieve("resp_1")


def test_messages_take_anthropics_header_and_give_its_errors(serving):
    body = {"messages": [USER], "max_tokens": 1}
    with serving(Access(api_keys=("right",))) as http:
        for headers, change, status, kind in (
            ({"x-api-key": "wrong"}, {}, 401, "authentication_error"),
            ({"x-api-key": "right"}, {"model": "other"}, 404, "not_found_error"),
            ({"x-api-key": "right"}, {"messages": []}, 400, "invalid_request_error"),
            ({"x-api-key": "right"}, {"system": "a" * (9 << 20)}, 413, "request_too_large"),
        ):
            reply = http.post("/v1/messages", json=body | change, headers=headers)
            assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (
                status,
                "error",
                kind,
            )
            assert reply.headers["request-id"]
        both = {"x-api-key": "right", "authorization": "Bearer stale"}
        assert http.post("/v1/messages", json=body, headers=both).status_code == 200
        assert http.post("/v1/responses", json={"input": "a"}).status_code == 401
        assert 'http_responses_total{status="401"} 2' in http.get("/metrics", headers=both).text


def test_a_failure_in_mid_stream_raises_in_each_sdk(chatty, monkeypatch):
    executor = chatty.router.pool.models["big"].executor
    monkeypatch.setattr(
        executor, "forward", lambda s, run=executor.forward: 1 / 0 if s[0].tokens[1:] else run(s)
    )
    with pytest.raises(openai.APIError):
        list(chatty.openai.responses.create(model="alias", input="a", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(
            chatty.anthropic.messages.create(
                model="alias", messages=[USER], max_tokens=9, stream=True
            )
        )


def test_odd_json_is_served_or_refused_but_never_a_500(chatty):
    half, deep = "\ud83d", "[" * 700 + "]" * 700
    odd = {"name": "f", "description": half, "strict": True}
    schemas = {"properties": {half: {"const": half}}}, {"default": float("nan")}
    for schema, strict in product(schemas, (False, True)):
        call = {"type": "function_call", "call_id": half, "name": half, "arguments": deep * strict}
        tool = odd | {"strict": strict, "parameters": schema, "input_schema": schema}
        for route, body in (
            ("chat/completions", {"messages": [USER | {half: half}], "functions": [tool]}),
            ("chat/completions", {"messages": [USER], "functions": [tool | {half: 1}]}),
            ("responses", {"input": "a", "tools": [{"type": "function", half: 1, **tool}]}),
            ("responses", {"input": [USER, call], "tools": [{"type": "function", **tool}]}),
            (
                "responses",
                {"input": half, "metadata": {half: half}, "tools": [{"type": "function", **tool}]},
            ),
            (
                "messages",
                {"messages": [USER], "system": half, "tools": [tool], "stop_sequences": [half]},
            ),
        ):
            sent = json.dumps(body | {"max_tokens": 1, "cache_salt": half})
            reply = chatty.http.post(
                f"/v1/{route}", content=sent, headers={"content-type": "application/json"}
            )
            assert reply.status_code in (200, 400), (route, reply.text)

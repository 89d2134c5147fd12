"""What coding agents send at their defaults is served. `tests/clients` runs the real programs."""

import json
import threading
import time

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from specrouter.engine.loop import Engine
from specrouter.engine.scheduler import Scheduler
from specrouter.server import answering
from specrouter.server.app import create_app
from specrouter.server.replicas.balance import prefix_of
from tests.live import serve_app
from tests.server.weather_call import CALL, FUNCTION, PARAMETERS, USER, saying

WEATHER = FUNCTION | {"input_schema": PARAMETERS}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: A"}}
GOALS = {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "weather"}]}


def text(words):
    return {"type": "text", "text": words}


def result(*content, beside=()):
    block = {"type": "tool_result", "tool_use_id": "c", "content": list(content)}
    return {"role": "user", "content": [block, *beside]}


def calling(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def events_in(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


@pytest.fixture
def ask(chatty, monkeypatch):
    """Posts a body, and returns the reply with the `prompt` that the model was given."""
    submitted, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda self, r: submitted.extend(r) or submit(self, r))

    def ask(route, **body):
        reply = chatty.http.post(f"/v1/{route}", json={"max_tokens": 1, **body})
        assert reply.status_code == 200, reply.text
        prompt = chatty.router.pool.tokenizer.decode(submitted[-1].prompt, False)
        return {"warnings": [], **reply.json(), "prompt": prompt}

    return ask


def both_ways(chatty, **asked):
    """A message's blocks and stop reason, which the SDK finds the same in a stream."""
    asked = {"model": "alias", "messages": [USER], "tools": [WEATHER], "max_tokens": 300, **asked}
    with chatty.anthropic.messages.stream(**asked) as events:
        replies = [events.get_final_message(), chatty.anthropic.messages.create(**asked)]
    streamed, whole = (
        ([b.input if b.type == "tool_use" else b.text for b in reply.content], reply.stop_reason)
        for reply in replies
    )
    assert streamed == whole
    return whole


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("goals__get", '{"a": 1}', {"name": "get", "namespace": "goals", "arguments": '{"a": 1}'}),
        (
            "patch",
            '{"input": "a\\nb"}',
            {"type": "custom_tool_call", "name": "patch", "input": "a\nb"},
        ),
        (
            "tool_search",
            '{"query": "a"}',
            {"type": "tool_search_call", "arguments": {"query": "a"}},
        ),
    ],
)
def test_a_call_comes_back_in_its_tools_own_form_and_is_replayed_as_the_model_wrote_it(
    chatty, ask, name, arguments, expected
):
    tools, said = [PATCH, GOALS, SEARCH, {"type": "web_search"}], calling(name, arguments)
    body = {"input": [USER], "tools": tools, "text": {"verbosity": "low"}, "max_tokens": 200}
    reply = ask("responses", **body, **saying(said))
    [call] = reply["output"]
    assert call.items() >= expected.items()
    assert "start: A" in reply["prompt"] and "web_search" not in reply["prompt"]
    for warning, word in zip(reply["warnings"], ("web_search", "patch", "verbosity"), strict=True):
        assert word in warning
    assert said in ask("responses", input=[USER, call], tools=tools)["prompt"]

    stream = chatty.http.post("/v1/responses", json=body | saying(said, stream=True))
    events = list(events_in(stream.iter_lines()))
    for event in events[2:-1]:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert events[-2]["item"].items() >= expected.items()


@pytest.mark.parametrize("arguments", ["{}", '{"input": 1}', '{"input": "a}'])
def test_a_custom_call_with_no_text_for_its_input_is_only_text(ask, arguments):
    reply = ask(
        "responses", input="a", tools=[PATCH], max_tokens=99, **saying(calling("patch", arguments))
    )
    assert [item["type"] for item in reply["output"]] == ["message"]


@pytest.mark.parametrize(
    ("choice", "name"),
    [({"type": "custom", "name": "patch"}, "patch"), ({"type": "function", "name": "get"}, "get")],
)
def test_tool_choice_names_a_custom_tool_or_one_in_a_namespace(chatty, ask, choice, name):
    closing = {
        "logit_bias": {chatty.router.pool.tokenizer.id_of('"'): 50},
        "reasoning": {"effort": "none"},
    }
    reply = ask(
        "responses", input="a", tools=[PATCH, GOALS], tool_choice=choice, max_tokens=200, **closing
    )
    assert [item["name"] for item in reply["output"]] == [name]


def test_tools_that_come_as_items_can_be_called_and_later_ones_keep_the_prefix(ask):
    first = [{"type": "additional_tools", "role": "developer", "tools": [SEARCH]}, USER]
    later = [
        {"type": "web_search_call", "id": "w"},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "goals"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [GOALS]},
        {"type": "agent_message", "author": "/root/a", "content": [text("Done.")]},
    ]
    before = ask("responses", input=first)["prompt"]
    reply = ask(
        "responses", input=first + later, max_tokens=99, **saying(calling("goals__get", "{}"))
    )
    assert '"tool_search"' in before and reply["prompt"].startswith(before)
    assert '"goals__get"' in reply["prompt"] and "/root/a:\nDone." in reply["prompt"]
    assert reply["output"][0]["namespace"] == "goals"
    assert reply["warnings"] == ["input: these items are left out: web_search_call"]


def test_two_tools_that_would_get_one_name_are_refused(chatty):
    tools = [GOALS, {"type": "function", "name": "goals__get"}]
    reply = chatty.http.post("/v1/responses", json={"input": "a", "tools": tools})
    assert reply.json()["error"]["param"] == "tools"


def test_the_last_effort_in_a_conversation_holds(ask):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    note = {"role": "system", "output_config": {"effort": "none"}}
    for reply in (
        ask("responses", input=[update, USER], reasoning={"effort": "high"}),
        ask("messages", messages=[USER, note], output_config={"effort": "high"}),
    ):
        assert reply["prompt"].endswith(
            "Rain?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )


@pytest.mark.parametrize(
    ("route", "opening", "idle"),
    [
        ("responses", ["response.created", "response.in_progress"], "response.in_progress"),
        ("messages", ["message_start"], "ping"),
    ],
)
def test_a_long_prompt_is_bridged_with_the_apis_own_events(
    chatty, monkeypatch, route, opening, idle
):
    release, run_round = threading.Event(), Scheduler.run_round
    monkeypatch.setattr(Scheduler, "run_round", lambda s: release.wait(0.01) and run_round(s))
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.01)
    body = {"input": "a", "messages": [USER], **saying("Yes", stream=True, reasoning_effort="none")}
    with chatty.http.stream("POST", f"/v1/{route}", json=body) as response:
        kinds = (event["type"] for event in events_in(response.iter_lines()))
        early = [next(kinds) for _ in range(len(opening) + 2)]
        release.set()
        rest = list(kinds)
    assert early == [*opening, idle, idle]
    assert opening[0] not in rest and rest[-1] in ("response.completed", "message_stop")


def test_tokens_that_send_nothing_do_not_count_as_life(chatty, monkeypatch):
    run_round = Scheduler.run_round
    monkeypatch.setattr(Scheduler, "run_round", lambda s: time.sleep(0.005) or run_round(s))
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.1)
    body = {"messages": [USER], "include_reasoning": False, "stream": True, "speculation": "off"}
    reply = chatty.http.post("/v1/messages", json=body | saying(f"<think>{'hm' * 30}</think>Yes"))
    assert "event: ping" in reply.text and "hm" not in reply.text


def test_a_changing_billing_line_never_reaches_the_prompt(ask):
    rules = "Be brief. " * 20
    plain = ask("messages", system=rules, messages=[USER])
    line = "x-anthropic-billing-header: cc_version=2.1.9.f3a; cc_entrypoint=cli; cch={};".format
    for system in (
        [text(line("1a2b3")), text(rules)],
        f"{line('9f8e7')}\n{rules}",
        line("0") + rules,
    ):
        reply = ask("messages", system=system, messages=[USER])
        assert reply["prompt"] == plain["prompt"] and reply["usage"]["input_tokens"] <= 16
    quoted = {"role": "user", "content": line("1")}
    assert line("1") in ask("messages", messages=[quoted])["prompt"]


@pytest.mark.parametrize("spell", [lambda *texts: list(map(text, texts)), "{}\n{}".format])
def test_a_changing_billing_line_does_not_move_a_conversation_to_another_replica(spell):
    def prefix(fields, rules):
        system = spell(f"x-anthropic-billing-header: cc_entrypoint=cli; {fields}", rules * 999)
        return prefix_of(json.dumps({"system": system, "messages": [USER]}).encode())

    assert prefix("cch=1a2b3;", "s") == prefix("cch=9f8e7; cc_prev_req=1;", "s")
    assert prefix("cch=1a2b3;", "s") != prefix("cch=1a2b3;", "t")


def test_too_long_a_message_is_refused_in_anthropics_words_with_its_true_size(chatty):
    for size in (2029, 2030, 30_000):
        body = {"messages": [{"role": "user", "content": "a" * size}]}
        count = chatty.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
        error = chatty.http.post("/v1/messages", json=body | {"stream": True}).json()["error"]
        assert (
            error["message"]
            == f"prompt is too long: {count} tokens > {2047 if count == 2048 else 2048} maximum"
        )


def test_a_providers_tool_is_left_out_unless_it_is_chosen(chatty, ask):
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    searched = [{"type": "server_tool_use", "id": "s"}, {"type": "web_search_tool_result"}]
    messages = [USER, {"role": "assistant", "content": searched}, USER]
    reply = ask("messages", messages=messages, tools=tools)
    assert '"weather"' in reply["prompt"] and '"web_search"' not in reply["prompt"]
    assert "web_search_20250305" in reply["warnings"][0]
    body = {
        "messages": [USER],
        "tools": tools,
        "tool_choice": {"type": "tool", "name": "web_search"},
    }
    assert chatty.http.post("/v1/messages", json=body).json()["error"]["param"] == "tool_choice"


REFERENCE = {"type": "tool_reference", "tool_name": "late"}
LATE = {"name": "late", "description": "Loaded late.", "defer_loading": True}


def added(tool):
    return {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}


@pytest.mark.parametrize(
    ("loading", "tools"),
    [
        ([result(REFERENCE, REFERENCE)], [LATE]),
        ([result(), added({"type": "tool_reference", "name": "late"})], [LATE]),
        ([result(), added({"type": "tool_definition", "definition": LATE})], []),
    ],
)
def test_a_deferred_tool_is_described_once_where_it_is_loaded(ask, loading, tools):
    before = ask("messages", messages=[USER], tools=[WEATHER])["prompt"]
    body = {"messages": [USER, USE, *loading], "tools": [WEATHER, *tools], "max_tokens": 99}
    reply = ask("messages", **body, **saying(calling("late", "{}")))
    assert reply["prompt"].startswith(before) and reply["prompt"].count("Loaded late.") == 1
    assert reply["content"][0]["name"] == "late" and "late" in reply["warnings"][0]


def test_a_deferred_tool_is_listed_if_only_the_provider_could_load_it(ask):
    search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert "Loaded late." in ask("messages", messages=[USER], tools=[search, LATE])["prompt"]


@pytest.mark.parametrize("note", ["<system-reminder>Hurry.</system-reminder>", "Tool loaded."])
@pytest.mark.parametrize("stream", [False, True])
def test_omitted_thinking_is_still_in_the_next_step_of_a_loop(chatty, ask, stream, note):
    asked = {"model": "alias", "messages": [USER], "tools": [WEATHER], "max_tokens": 200}
    asked["extra_body"] = saying(
        f"<think>\nZürich?\n</think>\n\n{CALL}", thinking={"type": "adaptive", "display": "omitted"}
    )
    if stream:
        with chatty.anthropic.messages.stream(**asked) as events:
            blocks = events.get_final_message().content
    else:
        blocks = chatty.anthropic.messages.create(**asked).content
    assert blocks[0].thinking == ""
    said = {"role": "assistant", "content": [block.to_dict() for block in blocks]}
    reminded = result(text("wet"), beside=[text(note)])
    prompt = ask("messages", messages=[USER, said, reminded], tools=[WEATHER])["prompt"]
    assert f"<think>\nZürich?\n</think>\n\n{CALL}" in prompt and f"wet\n\n{note}" in prompt


@pytest.mark.parametrize(
    ("route", "field", "image"),
    [
        ("messages", "messages", {"type": "image", "source": {"data": "AAAA"}}),
        ("responses", "input", {"type": "input_image", "image_url": "data:,AAAA"}),
        ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": "data:,AAAA"}}),
    ],
)
def test_an_image_is_a_placeholder_unless_the_user_has_just_attached_it(
    chatty, ask, route, field, image
):
    def returning(*content):
        return {
            "messages": result(*content),
            "responses": {"type": "custom_tool_call_output", "call_id": "c", "output": content},
            "chat/completions": {"role": "tool", "tool_call_id": "c", "content": content},
        }[route]

    shown = {"role": "user", "content": [text("See."), image]}
    for history in ([USER, returning(image)], [USER, returning(text("a")), shown], [shown, USER]):
        reply = ask(route, **{field: history})
        assert "[image left out" in reply["prompt"] and "AAAA" not in reply["prompt"]
        assert reply["warnings"][0].endswith(": image")
    for history in ([shown], [USER, shown, {"role": "system", "content": "A note."}]):
        error = chatty.http.post(f"/v1/{route}", json={field: history}).json()["error"]
        assert error["param"] == field and "image" in error["message"]


@pytest.mark.parametrize("returned", ["Read.", [text("Read.")]])
def test_media_that_opencode_sends_after_a_result_does_not_end_the_loop(ask, returned):
    call = {"id": "c", "function": {"name": "weather", "arguments": "{}"}}
    media = [text("Attached media from tool result:"), {"type": "image_url"}]
    messages = [
        USER,
        {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": returned},
        {"role": "user", "content": media},
    ]
    reply = ask("chat/completions", messages=messages)
    assert "<think>\nLook." in reply["prompt"] and reply["warnings"][0].endswith(": image")
    assert "Read.\nAttached media from tool result:\n[image left out" in reply["prompt"]


def test_a_chats_limit_may_be_more_than_the_context_holds(ask):
    for limit in ("max_tokens", "max_completion_tokens"):
        messages = [{"role": "user", "content": "a" * 2020}]
        reply = ask("chat/completions", messages=messages, ignore_eos=True, **{limit: 32000})
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
            2048,
            "length",
        )


def test_a_served_name_may_be_a_pattern(router):
    with serve_app(create_app(router, ["claude-*", "alias"])) as http:

        def reply(**model):
            return http.post("/v1/messages", json={"messages": [USER], "max_tokens": 1, **model})

        assert reply(model="claude-opus-9[1m]").json()["model"] == "claude-opus-9[1m]"
        assert reply().json()["model"] == "alias"
        assert [reply(model=name).status_code for name in ("my-claude-1", "claude-" * 99)] == [
            404,
            404,
        ]
        assert "claude" not in http.get("/v1/models").text


@pytest.mark.parametrize(
    "arguments", ['{"city": Oslo}', '{"city": "Oslo",}', '{"a": NaN}', '{"a": 1e999}']
)
def test_a_call_that_is_not_json_is_only_text(chatty, arguments):
    broken, as_text = calling("weather", arguments), f"weather({arguments})"
    assert both_ways(chatty, extra_body=saying(broken)) == ([as_text], "end_turn")
    blocks = [f"So:\n{as_text}", {"city": "Zürich"}]
    assert both_ways(chatty, extra_body=saying(f"So:{broken}\n{CALL}")) == (blocks, "tool_use")


def test_a_call_that_is_cut_is_only_text(chatty):
    [said], reason = both_ways(chatty, max_tokens=48, extra_body=saying(CALL))
    assert said.startswith('weather({"city": "') and reason == "max_tokens"
    stopped = both_ways(chatty, stop_sequences=["rich"], extra_body=saying(CALL))
    assert stopped == (['weather({"city": "Zü)'], "stop_sequence")

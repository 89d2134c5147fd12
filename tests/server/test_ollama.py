"""Ollama's API, through its own client and LangChain's."""

import json
import math

import ollama
import pydantic
import pytest
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaLLM
from langchain_openai import ChatOpenAI, OpenAI

from specrouter.server.access import Access
from specrouter.server.apis.ollama.schemas import OllamaChatBody
from tests.server.weather_call import CALL, FUNCTION, PARAMETERS, USER, saying

TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]
OPTIONS = {"num_predict": 9, "seed": 3, "temperature": 0.9, "top_k": 30, "repeat_penalty": 1.2}
AS_OPENAI = {"max_tokens": 9, "seed": 3, "temperature": 0.9, "top_k": 30, "repetition_penalty": 1.2}


class Trip(pydantic.BaseModel):
    rain: bool


@pytest.fixture(scope="module")
def url(chatty):
    return str(chatty.http.base_url).rstrip("/")


@pytest.fixture(scope="module")
def client(url):
    return ollama.Client(url)


@pytest.fixture
def says(monkeypatch):
    """Makes the model's next answers these words, for clients that cannot send a grammar."""
    from specrouter.server.apis import service

    settings_of = service.settings_of

    def say(words):
        def forced(body):
            return settings_of(body.model_copy(update=saying(words)))

        monkeypatch.setattr(service, "settings_of", forced)

    return say


def prompt_of(chatty, path, **body):
    """The size of the prompt that it makes."""
    reply = chatty.http.post(path, json=body | {"stream": False, "max_tokens": 1}).json()
    return reply["prompt_eval_count"] if "/api/" in path else reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_and_generate_answer_as_openais_chat_does(chatty, client, stream):
    messages = [{"role": "system", "content": "Be brief."}, USER]
    theirs = chatty.http.post(
        "/v1/chat/completions", json={"messages": messages} | AS_OPENAI
    ).json()
    chat = client.chat("alias", messages, stream=stream, options=OPTIONS)
    made = client.generate(
        "big:latest", "Rain?", system="Be brief.", stream=stream, options=OPTIONS
    )
    chat, made = (list(each) if stream else [each] for each in (chat, made))
    text = theirs["choices"][0]["message"]["content"]
    assert "".join(line.message.content for line in chat) == text
    assert "".join(line.response for line in made) == text
    for *before, last in (chat, made):
        assert not any(line.done for line in before)
        assert (last.done, last.done_reason, last.eval_count) == (True, "length", 9)
        assert last.prompt_eval_count == theirs["usage"]["prompt_tokens"]
        assert last.total_duration >= last.prompt_eval_duration > 0 < last.eval_duration


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls_come_apart(client, says, stream):
    says(f"<think>\nHm.\n</think>\n\nLook.\n{CALL}\n{CALL}")
    reply = client.chat("alias", [USER], tools=TOOLS, think=True, stream=stream)
    messages = [line.message for line in (reply if stream else [reply])]
    assert "".join(each.thinking or "" for each in messages) == "Hm."
    assert "".join(each.content for each in messages) == "Look."
    calls = [call.function for each in messages for call in each.tool_calls or ()]
    assert [(call.name, call.arguments) for call in calls] == [("weather", {"city": "Zürich"})] * 2


def test_a_history_of_calls_makes_the_same_prompt_as_in_openais_chat(chatty):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    ours = [
        USER | {"role": "User"},
        {"role": "assistant", "thinking": "Hm, hm.", "tool_calls": [{"function": function}]},
        {"role": "tool", "tool_name": "weather", "content": "Dry."},
    ]
    theirs = [
        USER,
        {
            "role": "assistant",
            "reasoning": "Hm, hm.",
            "tool_calls": [{"id": "c", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "Dry."},
    ]
    size = prompt_of(chatty, "/v1/chat/completions", messages=theirs, tools=TOOLS)
    assert prompt_of(chatty, "/api/chat", messages=ours, tools=TOOLS) == size
    unthinking = prompt_of(chatty, "/v1/chat/completions", messages=[USER], reasoning_effort="none")
    assert prompt_of(chatty, "/api/chat", messages=[USER], think=False) == unthinking
    assert prompt_of(chatty, "/api/chat", messages=[USER], think=True) < unthinking


def test_format_is_enforced(client):
    reply = client.chat(
        "alias",
        [USER],
        format=Trip.model_json_schema() | {"additionalProperties": False},
        think=False,
    )
    Trip.model_validate_json(reply.message.content)
    made = client.generate("alias", "Rain?", format="json", think=False, options={"num_predict": 1})
    assert made.response == "{"


def test_raw_prompts_suffixes_and_logprobs_are_as_in_completions(chatty, client):
    for more in ({"raw": True}, {"suffix": "end"}):
        body = {"prompt": "abc", "suffix": more.get("suffix"), "logprobs": 2} | AS_OPENAI
        [theirs] = chatty.http.post("/v1/completions", json=body).json()["choices"]
        made = client.generate(
            "alias", "abc", options=OPTIONS, logprobs=True, top_logprobs=2, **more
        )
        assert made.response == theirs["text"]
        assert [each.logprob for each in made.logprobs] == theirs["logprobs"]["token_logprobs"]
        assert {len(each.top_logprobs) for each in made.logprobs} == {2}


def test_a_context_carries_a_conversation_on(client):
    first = client.generate("alias", "Rain?", options=OPTIONS)
    second = client.generate("alias", "Rain?", context=first.context, options=OPTIONS)
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count == len(first.context) + first.prompt_eval_count


def test_a_conversation_that_outgrows_the_context_loses_its_oldest_turns(chatty):
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": role, "content": "x" * 200} for role in ("user", "assistant")] * 9 + [USER]
    body = {"messages": [system, *turns], "stream": False, "options": {"num_predict": 1}}
    reply = chatty.http.post("/api/chat", json=body).json()
    assert "turns before number 13" in reply["warnings"][0]
    assert reply["prompt_eval_count"] == prompt_of(
        chatty, "/api/chat", messages=[system, *turns[12:]]
    )
    for more in ({"truncate": False}, {"messages": [USER | {"content": "x" * 3000}]}):
        assert (
            "the context holds" in chatty.http.post("/api/chat", json=body | more).json()["error"]
        )


def test_so_does_a_loop_of_calls_and_a_context(chatty, client):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    loop = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x" * 400}]
    size = prompt_of(chatty, "/api/chat", messages=[USER, *loop * 9])
    assert size == prompt_of(chatty, "/api/chat", messages=[USER, *loop * 2])  # Three take 1,548.
    made = client.generate("alias", "Rain?", context=[5] + [6] * 3000, options={"num_predict": 1})
    assert (made.prompt_eval_count, made.context[:2]) == (1537, [5, 6])


def test_any_role_and_a_tool_with_no_type_are_taken(chatty):
    tools = [TOOLS[0] | {"type": ""}]
    messages = [{"role": "control", "content": "thinking"}, USER]
    assert prompt_of(chatty, "/api/chat", messages=messages, tools=tools) > 100


def test_models_are_listed_and_described(client):
    assert [model.model for model in client.list().models] == ["alias"]
    [running] = client.ps().models
    assert (running.details.family, running.details.format) == ("llama", "safetensors")
    shown = client.show("alias")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == running.context_length == 2048
    assert client.generate("alias", keep_alive=0).done_reason == "unload"
    assert client.chat("alias", []).done_reason == "load"


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda client: client.chat("other", [USER]), 404, "not served here"),
        (lambda client: list(client.chat("other", [USER], stream=True)), 404, "not served here"),
        (lambda client: client.show("other"), 404, "not served here"),
        (lambda client: client.pull("llama3"), 400, "--models-dir"),
        (lambda client: client.create("mine", from_="alias"), 400, "write a pool file"),
        (lambda client: client.delete("alias"), 400, "remove the model"),
        (lambda client: client.embed("alias", "a"), 400, "cannot embed: it generates text"),
        (lambda client: client.generate("alias", "a", images=[b"a"]), 400, "only text"),
        (lambda client: client.chat("alias", [USER | {"images": [b"a"]}]), 400, "only text"),
        (lambda client: client.generate("alias", "a", template="b"), 400, "set raw"),
        (lambda client: client.generate("alias", "a", context=[10**6]), 400, "token ids"),
        (lambda client: client.generate("alias", "a", keep_alive="soon"), 400, "such as 10m"),
        (lambda client: client.generate("alias", "a", options={"top_p": 7}), 400, "top_p"),
        (
            lambda client: client.generate("alias", "a", options={"typical_p": 0.5}),
            400,
            "typical_p",
        ),
    ],
)
def test_errors_are_ollamas(client, call, status, words):
    with pytest.raises(ollama.ResponseError) as raised:
        call(client)
    assert raised.value.status_code == status
    assert words in raised.value.error


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (30, 30),
        ("30", 30),
        ("1h30m", 5400),
        ("1.5s", 1.5),
        ("20ms", 0.02),
        ("-1m", math.inf),
        (-1, math.inf),
    ],
)
def test_keep_alive_is_a_number_or_a_duration(given, seconds):
    assert OllamaChatBody(keep_alive=given).keep_alive == seconds


def test_curls_form_is_taken_as_json_unless_a_web_page_sent_it(chatty):
    body = json.dumps({"prompt": "a", "options": {"num_predict": 3}})
    form = {"content-type": "application/x-www-form-urlencoded"}
    reply = chatty.http.post("/api/generate", content=body, headers=form)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert json.loads(reply.text.splitlines()[-1])["done"]
    from_a_page = form | {"origin": "http://page.example"}
    assert chatty.http.post("/api/generate", content=body, headers=from_a_page).status_code == 400


def test_keys_and_limits_hold(serving):
    with serving(Access(api_keys=("key",))) as http:
        paths = [
            path
            for path in http.get("/openapi.json", headers={"x-api-key": "key"}).json()["paths"]
            if "/api/" in path
        ]
        assert len(paths) == 13
        for path in paths:
            assert "send a valid key" in http.post(path, json={}).json()["error"]
        client = ollama.Client(str(http.base_url), headers={"authorization": "Bearer key"})
        assert client.list().models
        with pytest.raises(ollama.ResponseError, match="larger than 8 MiB"):
            client.generate("alias", "a" * (9 << 20))


@pytest.mark.parametrize("api", ["ollama", "openai"])
def test_langchain_chats_streams_and_calls_at_its_defaults(url, says, api):
    @tool
    def weather(city: str) -> str:
        """Today's."""
        return f"Dry in {city}."

    if api == "ollama":
        chat, plain = (kind(model="alias", base_url=url) for kind in (ChatOllama, OllamaLLM))
    else:
        chat, plain = (
            kind(model="alias", base_url=f"{url}/v1", api_key="none")
            for kind in (ChatOpenAI, OpenAI)
        )
    says("<think>Hm.</think>No rain.")
    assert chat.invoke("Rain?").content == "No rain."
    assert plain.invoke("Rain?").endswith("No rain.")
    assert "".join(piece.content for piece in chat.stream("Rain?")) == "No rain."
    says(CALL)
    asked = chat.bind_tools([weather]).invoke("Rain?")
    result = weather.invoke(asked.tool_calls[0])
    assert result.content == "Dry in Zürich."
    says("<think>Hm.</think>Dry.")
    answer = chat.bind_tools([weather]).invoke([("user", "Rain?"), asked, result])
    assert answer.content == "Dry."
    assert answer.usage_metadata["input_tokens"] > asked.usage_metadata["input_tokens"]


@pytest.mark.parametrize("kind", [ChatOllama, ChatOpenAI])
def test_langchains_structured_output(url, kind):
    where = {"base_url": url} if kind is ChatOllama else {"base_url": f"{url}/v1", "api_key": "k"}
    bounded = type("Trip", (Trip,), {"model_config": {"extra": "forbid"}})
    chat = kind(model="alias", **where).with_structured_output(bounded)
    # With random weights, its thinking would never end.
    switch = {"reasoning": False} if kind is ChatOllama else {"reasoning_effort": "none"}
    assert isinstance(chat.invoke("Rain?", **switch), Trip)

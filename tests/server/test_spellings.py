"""Nothing that shapes an answer is ignored in silence, however a client spells it."""

import json
import re

import pytest

from specrouter import SetupError, SpecRouter
from specrouter.engine.queue import Queue
from specrouter.server.access import Access
from tests.server.weather_call import CALL, FUNCTION, PARAMETERS, USER, saying

GO = {"prompt": "go go go go", "max_tokens": 12, "temperature": 0, "ignore_eos": True}
FLAG = {
    "type": "object",
    "properties": {"z": {"const": 1}},
    "required": ["z"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}
SET = {"type": "object", "properties": {"v": {"type": "array", "uniqueItems": True}}}


def completed(http, **body):
    return http.post("/v1/completions", json=GO | body).json()["choices"][0]["text"]


def chat(server, **body):
    body = json.dumps({"messages": [USER], "max_tokens": 200, **body})
    return server.http.post(
        "/v1/chat/completions", content=body, headers={"content-type": "application/json"}
    ).json()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 2, "repeat_last_n": -1}, {"repetition_penalty": 2}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"logit_bias": [[70, 100], [71, False]]}, {"logit_bias": {"70": 100}}),
        ({"structured_outputs": {"choice": ["x"]}}, {"guided_choice": ["x"]}),
        ({"structured_outputs": {"regex": "x"}}, {"guided_choice": ["x"]}),
        ({"grammar": 'root ::= a "y"\na ::= [x]'}, {"guided_choice": ["xy"]}),
        ({"guided_grammar": 'start: "x" B\nB: "y"'}, {"guided_choice": ["xy"]}),
        ({"json_schema": FLAG}, {"guided_json": FLAG}),
        ({"structured_outputs": {"json": FLAG}}, {"guided_json": FLAG}),
        ({"response_format": {"type": "json_object", "schema": FLAG}}, {"guided_json": FLAG}),
        ({"response_format": {"type": "json_schema", "schema": FLAG}}, {"guided_json": FLAG}),
    ],
    ids=range(11),
)
def test_another_servers_spelling_is_honoured(http, theirs, ours):
    assert completed(http, **theirs) == completed(http, **ours) != completed(http)


def test_values_that_ask_for_nothing_are_taken(http):
    idle = {"mirostat": 0, "typical_p": 1.0, "grammar": "", "top_n_sigma": -1, "repeat_last_n": 64}
    assert completed(http, **idle, bad_words=[], use_beam_search=False) == completed(http)


def test_minus_one_is_no_seed_and_no_limit(http):
    assert len({completed(http, seed=-1, temperature=2) for _ in range(3)}) == 3
    reply = http.post("/v1/completions", json=GO | {"max_tokens": -1, "prompt": "a" * 480}).json()
    assert reply["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    "change",
    [
        {"mirostat": 2},
        {"typical_p": 0.9},
        {"dry_multiplier": 0.8},
        {"thinking_token_budget": 0},
        {"prompt_logprobs": 0},
        {"reasoning_effort": "high"},
        {"repeat_last_n": -2},
        {"repeat_penalty": 1000},
        {"repeat_penalty": 2, "repetition_penalty": 3},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"grammar": "root ::= missing"},
        {"grammar": "start: a\na[max_tokens=3]: /.*/"},
        {"json_schema": FLAG, "guided_regex": "a"},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": SET, "strict": True},
            }
        },
    ],
    ids=lambda change: ascii(change)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_its_own_name(http, change):
    error = http.post("/v1/completions", json=GO | change).json()["error"]
    assert error["param"] in change and error["param"] in error["message"]


def test_a_keyword_that_is_not_enforced_is_named_in_every_api(chatty):
    wish, brief = {"type": "json_schema", "schema": SET}, {"max_tokens": 2}
    for route, body in (
        ("chat/completions", {"messages": [USER], "response_format": wish}),
        ("responses", {"input": "a", "text": {"format": wish}}),
        ("messages", {"messages": [USER], "output_config": {"format": wish}}),
    ):
        [warning] = chatty.http.post(f"/v1/{route}", json=body | brief).json()["warnings"]
        assert "uniqueItems at #/properties/v" in warning
        assert (
            warning in chatty.http.post(f"/v1/{route}", json=body | brief | {"stream": True}).text
        )
    with pytest.warns(UserWarning, match="uniqueItems"):
        chatty.router.generate("a", guided_json=SET, **brief)


def test_a_cache_salt_keeps_prefixes_apart(http):
    def cached(salt):
        reply = http.post("/v1/completions", json=GO | {"prompt": "salt " * 9, "cache_salt": salt})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in "aab"] == [0, 32, 0]


def test_turns_go_by_api_key_whatever_the_salt(serving, monkeypatch):
    add, keys = Queue.add, []
    monkeypatch.setattr(Queue, "add", lambda queue, g: keys.append(g.owners[0]) or add(queue, g))
    with serving(Access(api_keys=("a", "b"))) as http:
        for key, salt in [("a", None), ("a", "1"), ("a", "2"), ("b", "1")]:
            body, headers = GO | {"prompt": "salt", "cache_salt": salt}, {"x-api-key": key}
            http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_tokenize_counts_what_chat_would_send(chatty):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "refusal", "refusal": "No \ud83d"}]
    messages = [USER, {"role": "assistant", "content": parts}, USER]
    counts = set()
    for more in ({}, {"tools": [TOOL]}, {"reasoning": {"effort": "none"}}):
        body = json.dumps({"messages": messages, "temperature": 0, **more})
        tokens = chatty.http.post(
            "/tokenize", content=body, headers={"content-type": "application/json"}
        ).json()["tokens"]
        assert (
            len(tokens)
            == chat(chatty, messages=messages, max_tokens=0, **more)["usage"]["prompt_tokens"]
        )
        assert "No \ufffd" in chatty.router.pool.tokenizer.decode(tokens)
        counts.add(len(tokens))
    assert len(counts) == 3


def test_functions_are_tools_and_are_answered_in_their_own_terms_too(chatty):
    [choice] = chat(chatty, functions=[TOOL["function"]], **saying(CALL))["choices"]
    called = {"name": "weather", "arguments": '{"city": "Zürich"}'}
    assert (choice["finish_reason"], choice["message"]["function_call"]) == (
        "function_call",
        called,
    )

    def counted(made, result):
        return chat(
            chatty,
            messages=[USER, {"role": "assistant", **made}, {"content": "wet", **result}],
            max_tokens=0,
        )["usage"]

    old = counted({"function_call": called}, {"role": "function", "name": "weather"})
    assert old == counted({"tool_calls": choice["message"]["tool_calls"]}, {"role": "tool"})


def test_a_model_may_think_before_its_json_and_a_strict_call_fits(chatty):
    opener, closer, call = map(
        chatty.router.pool.tokenizer.id_of, ("<think>", "</think>", "<tool_call>")
    )
    wish = {"type": "json_object", "schema": FLAG}
    [choice] = chat(
        chatty, response_format=wish, logit_bias={opener: 99, closer: 99}, return_token_ids=True
    )["choices"]
    assert (choice["token_ids"][:2], json.loads(choice["message"]["content"])) == (
        [opener, closer],
        {"z": 1},
    )
    strict = {"type": "function", "function": TOOL["function"] | {"strict": True}}
    [choice] = chat(chatty, tools=[strict], parallel_tool_calls=False, logit_bias={call: 99})[
        "choices"
    ]
    [made] = choice["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"])["city"] in ("Oslo", "Zürich")
    hidden = chat(chatty, include_reasoning=False, **saying("<think>hm</think>Yes"))["choices"]
    assert hidden[0]["message"] == {"role": "assistant", "content": "Yes"}


def test_sampling_defaults_are_the_checkpoints_under_the_operators_under_the_requests(chatty):
    def kinds(**body):
        body |= {"prompt": "hello", "n": 5, "ignore_eos": True}
        return len(
            {c["text"] for c in chatty.http.post("/v1/completions", json=body).json()["choices"]}
        )

    assert (kinds(), kinds(top_k=-1)) == (1, 5)
    target = chatty.router.pool.spec.target.model
    with SpecRouter(
        target=target, generation_config="none", override_generation_config={"min_p": 0.1}
    ) as router:
        assert router.defaults == {"min_p": 0.1}
    for bad in ({"seed": 1}, {"top_p": 2}):
        with pytest.raises(SetupError, match=next(iter(bad))):
            SpecRouter(target="never loaded", override_generation_config=bad)


def test_a_suffix_and_infill_ask_for_the_middle_and_code_stays_text(chatty, http):
    tokenizer, prefix = chatty.router.pool.tokenizer, "a = '<|fim_middle|>"
    before, after, middle, separator = map(
        tokenizer.id_of, ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
    )
    spelt = [token for character in prefix for token in tokenizer.encode(character)]
    prompt = [before, *spelt, after, *tokenizer.encode("'"), middle]
    brief = {"max_tokens": 8, "ignore_eos": True}
    expected = chatty.router.generate(prompt, **brief).text
    reply = chatty.http.post(
        "/v1/completions", json={"prompt": prefix, "suffix": "'", **brief}
    ).json()
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (expected, len(prompt))

    body = {"input_prefix": prefix, "input_suffix": "'", "n_predict": 8, "ignore_eos": True}
    whole = chatty.http.post("/infill", json=body | {"n_indent": 4}).json()
    assert (whole["content"], whole["stop_type"], whole["warnings"]) == (
        expected,
        "limit",
        ["n_indent has no effect here"],
    )
    chunks = list(
        map(
            json.loads,
            re.findall(
                "data: (.*)\n", chatty.http.post("/infill", json=body | {"stream": True}).text
            ),
        )
    )
    assert "".join(chunk["content"] for chunk in chunks) == expected
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]

    files = {"input_extra": [{"filename": "b", "text": "c"}], "logit_bias": {separator: 100}}
    ended = chatty.http.post("/infill", json=body | files | {"ignore_eos": False}).json()
    assert (ended["content"], ended["stop_type"], ended["tokens_evaluated"]) == (
        "",
        "eos",
        len(prompt) + 6,
    )
    assert "fill-in-the-middle" in http.post("/infill", json=body).json()["error"]["message"]

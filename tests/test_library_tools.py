"""The library's tools, and its answers' thinking and calls."""

import json

import pytest

from specrouter import Output, ParsedOutput, RequestError, SpecRouter, ToolCall
from specrouter.intake.checks import build_request, request_and_turn
from specrouter.parsed_output import OutputParser
from tests import tiny
from tests.chat.published import pool_for, template, words_for

ASKED = [{"role": "user", "content": "Weather?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    words = words_for(template("qwen3"), "special")
    model = tiny.model(vocab_size=len(words), max_position_embeddings=2048)
    with SpecRouter(tiny.save(model, tmp_path_factory.mktemp("tools"), words), threads=1) as router:
        yield router


def parsed(text, size, reason="stop", **settings):
    request, turn = request_and_turn(pool_for("qwen3"), ASKED, None, tools=TOOLS, **settings)
    parser, starts = OutputParser(request, turn), range(0, len(text), size)
    outputs = [*(Output(text[at : at + size], []) for at in starts), Output("", [], reason)]
    return ParsedOutput.join(map(parser.parse, outputs))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_thinking_words_and_calls_are_told_apart_however_the_text_is_cut(size):
    clock = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    text = f"<think>\nHm.\n</think>\n\nI will look.\n{CALL}\n{clock}"
    answer = parsed(text, size)
    assert (answer.text, answer.thinking, answer.content) == (text, "Hm.", "I will look.")
    assert answer.tool_calls == [ToolCall("weather", {"city": "Oslo"}), ToolCall("clock", {})]
    assert len({call.id for call in answer.tool_calls}) == 2
    assert parsed(text, size, parallel_tool_calls=False).tool_calls == answer.tool_calls[:1]
    assert not parsed(text, size, tool_choice="none").tool_calls


@pytest.mark.parametrize("end", ['{"city"', "Oslo"])
def test_a_call_that_is_cut_short_is_content(end):
    answer = parsed(f"{CALL}\n{CALL[: CALL.index(end)]}", 5, "length")
    assert answer.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    assert "weather" in answer.content


@pytest.mark.parametrize(
    "choice", ["weather", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_chosen_tool_is_called_and_its_result_goes_back(router, choice):
    settings = {"tools": TOOLS, "reasoning_effort": "none", "seed": 1}
    answer = router.generate(ASKED, tool_choice=choice, **settings)
    assert answer.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    assert (answer.content, answer.finish_reason) == ("", "stop")
    assert json.loads(answer.text)["name"] == "weather"  # Its markers are special tokens.
    assert answer.text == "".join(text for _, text in answer.proposers)
    shown = router.generate(ASKED, tool_choice=choice, skip_special_tokens=False, **settings)
    assert shown.text.startswith("<tool_call>")

    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "Rain"}
    request = build_request(router.pool, [*ASKED, answer.message, result], **settings)
    prompt = router.pool.tokenizer.decode(request.prompt, False)
    assert CALL in prompt
    assert "<tool_response>\nRain" in prompt


def test_a_streams_pieces_hold_the_thinking_and_the_content(router):
    text = "<think>\nHm.\n</think>\n\nYes"
    pieces = list(router.stream(ASKED, guided_choice=[text]))
    answer = ParsedOutput.join(pieces)
    assert Output.join(pieces).text == answer.text == text
    assert answer.message == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    continued = router.generate("abc", guided_choice=["<think>a"], skip_special_tokens=False)
    assert (continued.content, continued.thinking) == ("<think>a", "")


def test_the_model_is_told_of_tools_in_either_form_unless_it_may_call_none():
    def prompt(**settings):
        return build_request(pool_for("qwen3"), ASKED, **settings).prompt

    assert prompt(tools=[tool["function"] for tool in TOOLS]) == prompt(tools=TOOLS) != prompt()
    assert prompt(tools=TOOLS, tool_choice="none") == prompt()


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"tools": TOOLS[0]}, "tools"),
        ({"tools": [print]}, "tools"),
        ({"tools": [{"name": "two words"}]}, "tools"),
        ({"tools": [{"name": "a", "parameters": "{}"}]}, "tools"),
        ({"tools": [{"name": "a", "input_schema": CITY}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": True}, "tool_choice"),
    ],
)
def test_bad_tools_are_refused(router, settings, param):
    with pytest.raises(RequestError) as caught:
        router.stream(ASKED, **settings)
    assert caught.value.param == param


def test_tools_need_chat_messages(router):
    with pytest.warns(UserWarning, match="tools: they are left out"):
        router.generate("abc", tools=TOOLS, max_tokens=1)
    with pytest.raises(RequestError, match="needs a prompt of chat messages"):
        router.generate("abc", tools=TOOLS, tool_choice="required")

"""The template for gpt-oss files that hold none, against the published one."""

import pytest

from specrouter.chat.conversation import Conversation
from specrouter.errors import RequestError
from specrouter.intake.tools import read_tools
from specrouter.models.sources.gguf.plain_templates import HARMONY
from tests.chat import published


def tool(name, properties, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


FIELDS = {
    "city": {"type": "string", "description": "Où?"},
    "days": {"type": "integer", "default": 3},
    "unit": {"type": "string", "enum": ["C", "F"]},
    "hours": {"type": "array", "items": {"type": "number"}},
    "exact": {"type": "boolean"},
    "other": {},
}
TOOLS = [tool("weather", FIELDS, ["city"]), tool("clock", {})]
CALL = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": 'At "noon"'},
    {"role": "assistant", "content": "Noon.", "reasoning_content": "Tell."},
    {"role": "user", "content": "Thanks"},
]


def prompt(template, messages, tools, **settings):
    tokenizer = published.stand_in(published.words_for(template, "special")).tokenizer
    shown, calling = read_tools(tools, None, True)
    turn = Conversation(messages=messages, tools=shown, calling=calling, **settings)
    turn = turn.turn(tokenizer, 1 << 15)
    return turn.format, tokenizer.decode(turn.prompt, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("messages", "tools", "settings"),
    [
        (CHAT[1:2], None, {}),
        (CHAT[:2], None, {"effort": "high"}),
        (CHAT[1:4], TOOLS, {}),
        (CHAT, TOOLS, {}),
        (CHAT[:5], TOOLS, {"continues": True}),
    ],
)
def test_it_writes_the_published_prompt(messages, tools, settings):
    expected = prompt(published.template("gptoss"), messages, tools, **settings)
    assert prompt(HARMONY, messages, tools, **settings) == expected


LINE = {"type": "object", "properties": {"line": {"type": ["integer", "null"]}}}
SHOWN = "{\nline?: number | null,\n}"


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"anyOf": [{"type": "array", "items": LINE}, {"type": "null"}]}, f"{SHOWN}[] | null"),
        (LINE | {"anyOf": [{"required": ["line"]}], "required": True}, SHOWN),
        ({"type": "array", "items": {"enum": ["a", "b"]}}, '("a" | "b")[]'),
        ({"type": "array", "items": True}, "any[]"),
        ({"type": "array", "items": [{"type": "string"}]}, "any[]"),
        (True, "any"),
    ],
)
def test_it_shows_nested_types(schema, shown):
    assert f"\nx?: {shown},\n" in prompt(HARMONY, CHAT[1:2], [tool("edit", {"x": schema})])[1]


@pytest.mark.parametrize("before", [CHAT[:2], CHAT[:5]])
def test_a_result_with_no_call_is_refused(before):
    with pytest.raises(RequestError, match="must follow its call"):
        prompt(HARMONY, [*before, CHAT[3]], TOOLS)

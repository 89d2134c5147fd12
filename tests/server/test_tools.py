import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specrouter import SpecRouter
from specrouter.server.message import MessageParser
from specrouter.server.tools import LLAMA3, QWEN, SMOLLM2
from tests import tiny
from tests.server.test_features import MESSAGES, TOOLS, fold

ARGUMENTS = r'{"a": "}\"\\", "b": [{}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
F, G = ("f", ARGUMENTS), ("g", "{}")


def parse(dialect, pieces, names="fg", several=True, thinking=False):
    parser, whole = MessageParser(dialect, set(names), several, thinking), {}
    for index, piece in enumerate(pieces):
        fold(whole, parser.feed(piece, last=index == len(pieces) - 1))
    calls = [
        (c["function"]["name"], c["function"]["arguments"]) for c in whole.get("tool_calls", ())
    ]
    return whole.get("reasoning_content", ""), whole.get("content", ""), calls


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (
            QWEN,
            f"<think>\na < b</think>\n\nSo:<tool_call>\n{CALL}\n</tool_call>",
            ("a < b", "So:", [F]),
        ),
        (
            QWEN,
            f"<tool_call>{CALL}</tool_call>\n<tool_call>"
            '{"arguments": {}, "name": "g"}</tool_call>',
            ("", "", [F, G]),
        ),
        (
            SMOLLM2,
            f'<tool_call>[{CALL}, {{"name":"g","arguments":{{}}}}]</tool_call>Done',
            ("", "Done", [F, G]),
        ),
        (LLAMA3, CALL.replace("arguments", "parameters") + '; {"name": "g"}', ("", "", [F, G])),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"cut', ("", "", [("f", '{"cut')])),
        (QWEN, "<think>never ends</thi", ("never ends</thi", "", [])),
    ],
)
@given(data=st.data())
def test_calls_are_found_however_the_text_is_cut(dialect, text, expected, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=9)))
    assert (
        parse(dialect, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        == expected
    )


@pytest.mark.parametrize("dialect", [QWEN, LLAMA3])
@given(
    st.lists(
        st.sampled_from(
            [
                "<tool_call>",
                "</tool_call>",
                "<",
                "<thin",
                "{",
                "}",
                "[",
                '"',
                " ",
                "a",
                '{"name": "other", "arguments": {}}',
            ]
        )
    )
)
def test_text_that_holds_no_call_is_never_lost(dialect, pieces):
    assert parse(dialect, [*pieces, ""]) == ("", "".join(pieces), [])


def test_arguments_stream_and_only_a_possible_marker_waits():
    parser = MessageParser(QWEN, {"f"}, True, False)
    assert parser.feed("Hi <to", False) == {"content": "Hi "}
    [call] = parser.feed('ol_call>{"name": "f", "arguments": {"a', False)["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a'}
    assert MessageParser(QWEN, (), True, False).feed("Hi <to", False) == {"content": "Hi <to"}


def test_one_call_at_most_and_reasoning_that_the_prompt_opened():
    assert parse(SMOLLM2, [f"<tool_call>[{CALL}, {CALL}]"], several=False) == ("", "", [F])
    assert parse(QWEN, ["hm</think>Yes"], thinking=True) == ("hm", "Yes", [])


@pytest.mark.parametrize(
    ("marker", "start"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "weather", "arguments": {'),
        ("ipython", '{"name": "weather", "parameters": {'),
    ],
)
def test_a_template_with_tools_renders_them_and_sets_the_dialect(serving, tmp_path, marker, start):
    words = tiny.tokenizer()
    words.add_tokens(["<tool_call>", "</tool_call>"])
    template = (
        f"{{# {marker} #}}{{% for t in tools or [] %}}{{{{ t.function.name }}}}{{% endfor %}}"
        + tiny.TEMPLATE
    )
    tiny.save(tiny.model(vocab_size=260), tmp_path, words)
    body = {"messages": MESSAGES, "tools": TOOLS, "tool_choice": TOOLS[0], "return_token_ids": True}
    with (
        SpecRouter(target=tmp_path, chat_template=template) as router,
        serving(router=router) as http,
    ):
        reply = http.post("/v1/chat/completions", json=body).json()
    [choice] = reply["choices"]
    assert reply["usage"]["prompt_tokens"] == 25 + len("weatherclock")
    assert words.decode(choice["token_ids"]).startswith(start)
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"city", "days"}

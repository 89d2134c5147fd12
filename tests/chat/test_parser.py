import pytest
from hypothesis import given
from hypothesis import strategies as st

from specrouter.chat.events import Arguments, End, Reasoning, Text, ToolUse
from specrouter.chat.formats.llama3 import LLAMA3
from specrouter.chat.formats.qwen import QWEN
from specrouter.chat.formats.smollm2 import SMOLLM2
from specrouter.chat.parser import Parser

ARGUMENTS = r'{"a": "}\"\\", "b": [{}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
F, G = ("f", ARGUMENTS), ("g", "{}")


def parse(form, pieces, names="fg", several=True, thinking=False):
    parser = Parser(form, set(names), several, thinking)
    events = [event for piece in pieces[:-1] for event in parser.feed(piece)]
    *events, end = events + parser.feed(pieces[-1], "stop")

    def joined(kind, index=None):
        own = (e for e in events if isinstance(e, kind) and getattr(e, "index", None) == index)
        return "".join(event.text for event in own)

    calls = [(e.name, joined(Arguments, e.index)) for e in events if isinstance(e, ToolUse)]
    assert end == End("calls" if calls else "stop")
    return joined(Reasoning), joined(Text), calls


@pytest.mark.parametrize(
    ("form", "text", "expected"),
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
def test_calls_are_found_however_the_text_is_cut(form, text, expected, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=9)))
    assert (
        parse(form, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == expected
    )


@pytest.mark.parametrize("form", [QWEN, LLAMA3])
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
def test_text_that_holds_no_call_is_never_lost(form, pieces):
    assert parse(form, [*pieces, ""]) == ("", "".join(pieces), [])


def test_arguments_stream_and_only_a_possible_marker_waits():
    parser = Parser(QWEN, {"f"}, True, False)
    assert parser.feed("Hi <to") == [Text("Hi ")]
    events = parser.feed('ol_call>{"name": "f", "arguments": {"a')
    assert events == [ToolUse(0, "f"), Arguments(0, '{"a')]
    assert parser.feed('"', "length") == [Arguments(0, '"'), End("length")]
    assert Parser(QWEN, (), True, False).feed("Hi <to") == [Text("Hi <to")]


def test_one_call_at_most_and_reasoning_that_the_prompt_opened():
    assert parse(SMOLLM2, [f"<tool_call>[{CALL}, {CALL}]"], several=False) == ("", "", [F])
    assert parse(QWEN, ["hm</think>Yes"], thinking=True) == ("hm", "Yes", [])

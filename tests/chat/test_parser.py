import pytest
from hypothesis import given
from hypothesis import strategies as st

from specrouter.chat.events import Arguments, End, Text, ToolUse
from specrouter.chat.formats import cohere, deepseek, functionary, others
from specrouter.chat.formats.format import WritableFormat
from specrouter.chat.formats.gemma import GEMMA
from specrouter.chat.formats.generic import GENERIC
from specrouter.chat.formats.glm import GLM
from specrouter.chat.formats.gpt_oss import GPT_OSS
from specrouter.chat.formats.granite import GRANITE3
from specrouter.chat.formats.known import FORMATS
from specrouter.chat.formats.llama3 import LLAMA3
from specrouter.chat.formats.mistral import MISTRAL, MISTRAL_LISTED
from specrouter.chat.formats.qwen import QWEN, QWEN_XML
from specrouter.chat.parser import FormatParser
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from tests.chat.published import sorted_out

ARGUMENTS = r'{"a": "}\"\\", "b": [{}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
F, G = ("f", ARGUMENTS), ("g", "{}")
TYPES = {"s": "string", "n": "integer", "b": "boolean", "l": "array", "o": ["string", "null"]}
PARAMETERS = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


def parser_of(form, names="fg", several=True, stage="start"):
    functions = dict.fromkeys(names, Schema(PARAMETERS, PARAMETERS))
    return FormatParser(form, Reader(functions, several), stage)


def parse(form, pieces, reason="stop", **settings):
    parser = parser_of(form, **settings)
    events = [event for piece in pieces[:-1] for event in parser.feed(piece)]
    *events, end = events + parser.feed(pieces[-1], reason)
    found = sorted_out(events)
    assert end == End("calls" if found[2] and reason == "stop" else reason)
    return found


def xml(**values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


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
            GENERIC,
            f'<tool_call>[{CALL}, {{"name":"g","arguments":{{}}}}]</tool_call>Done',
            ("", "Done", [F, G]),
        ),
        (LLAMA3, CALL.replace("arguments", "parameters") + '; {"name": "g"}', ("", "", [F, G])),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"cut', ("", "", [("f", '{"cut')])),
        (QWEN, "<think>never ends</thi", ("never ends</thi", "", [])),
        (QWEN, f" \n<think>a\n</think> \t\n<tool_call>{CALL}", ("a", "", [F])),
        (LLAMA3, f"\n <|python_tag|> {CALL}", ("", "", [F])),
        (GRANITE3, f"<|tool_call|>[{CALL}]", ("", "", [F])),
        (QWEN, f"<think>\nAsk.\n<tool_call>\n{CALL}\n</tool_call>\n", ("Ask.", "", [F])),
        (
            QWEN,
            f"<think>Maybe <tool_call>{CALL}</tool_call> or <tool_call>{{</think>No.",
            (f"Maybe <tool_call>{CALL}</tool_call> or <tool_call>{{", "No.", []),
        ),
        (
            QWEN_XML,
            xml(s="12\n", n="12", b="True", l="[None]", o="None", x="y z"),
            (
                "",
                "",
                [
                    (
                        "f",
                        r'{"s": "12\n", "n": 12, "b": true, "l": [null], "o": null, "x": "y z"}',
                    )
                ],
            ),
        ),
        (
            QWEN_XML,
            xml(s='"a"', n="many", o="nullify"),
            ("", "", [("f", r'{"s": "\"a\"", "n": "many", "o": "nullify"}')]),
        ),
        (
            GLM,
            "<tool_call>g</tool_call><tool_call>h</tool_call>",
            ("", "<tool_call>h</tool_call>", [G]),
        ),
        (
            GEMMA,
            '<|tool_call>call:f{a:{b:[<|"|>}"<|"|>,None]},"c": "<"}<tool_call|>',
            ("", "", [("f", r'{"a": {"b": ["}\"", null]}, "c": "<"}')]),
        ),
        (MISTRAL, f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", ("", "", [F])),
        (MISTRAL_LISTED, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1b2c3d4e"}}]', ("", "", [F])),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary"
            f"<|message|>Wait.<|end|><|start|>assistant{TO_F}{ARGUMENTS}<|call|>",
            ("hm", "Wait.", [F]),
        ),
        (
            GPT_OSS,
            "<|channel|> analysis<|message|> hm<|end|><|start|> assistant<|channel|> final"
            "<|message|>  Yes",
            ("hm", " Yes", []),
        ),
        (
            deepseek.DEEPSEEK_R1,
            "<think>hm</think>\n\nSo:<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f"
            f"\n```json\n{ARGUMENTS}\n```\n<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            ("hm", "So:", [F]),
        ),
        (functionary.FUNCTIONARY_3_2, "all\n>>> 1\nSo.>>>g\n{}", ("", ">>> 1\nSo.", [G])),
        (
            others.APRIEL,
            "Here are my reasoning steps:\nhm\n[BEGIN FINAL RESPONSE]\nYes\n[END FINAL RESPONSE]",
            ("hm", "Yes", []),
        ),
        (
            cohere.COMMAND_A,
            "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>Yes<|END_RESPONSE|>",
            ("hm", "Yes", []),
        ),
        (
            others.SOLAR,
            "<|think|>hm<|end|><|begin|>assistant<|content|>So<|end|><|begin|>assistant"
            "<|tool_calls|><|tool_call:begin|>a1<|tool_call:name|>g<|tool_call:args|>{}",
            ("hm", "So", [G]),
        ),
        (
            QWEN_XML,
            "<tool_call><function=f><parameter=n>1</parameter>",
            ("", "", [("f", '{"n": 1')]),
        ),
        (QWEN_XML, '<tool_call><function=f>{"n": 1}', ("", '<tool_call><function=f>{"n": 1}', [])),
        (GLM, "<tool_call>f", ("", "<tool_call>f", [])),
        (GPT_OSS, "today, with no header", ("", "today, with no header", [])),
    ],
)
@given(data=st.data())
def test_calls_are_found_however_the_text_is_cut(form, text, expected, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=9)))
    assert (
        parse(form, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == expected
    )


@pytest.mark.parametrize(
    "form", [QWEN, LLAMA3, QWEN_XML, GLM, GEMMA, MISTRAL, functionary.FUNCTIONARY_3_1]
)
@given(
    st.lists(
        st.sampled_from(
            [
                "<tool_call>",
                "</tool_call>",
                "<",
                "<thin",
                "\n",
                "<function=",
                "<|tool_call>call:",
                "[TOOL_CALLS]",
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
    parser = parser_of(QWEN)
    assert parser.feed("Hi <to") == [Text("Hi ")]
    events = parser.feed('ol_call>{"name": "f", "arguments": {"a')
    assert events == [ToolUse(0, "f"), Arguments(0, '{"a')]
    assert parser.feed('"', "length") == [Arguments(0, '"'), End("length")]
    assert parser_of(QWEN, names="").feed("Hi <to") == [Text("Hi <to")]


def test_one_call_at_most_and_reasoning_that_the_prompt_opened():
    assert parse(GENERIC, [f"<tool_call>[{CALL}, {CALL}]"], several=False) == ("", "", [F])
    assert parse(QWEN, ["hm</think>Yes"], stage="thinking") == ("hm", "Yes", [])


@pytest.mark.parametrize(
    ("form", "begun"),
    [
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=s>\nlong"),
        (GLM, "<tool_call>f<arg_key>s</arg_key><arg_value>long"),
        (GEMMA, '<|tool_call>call:f{s:<|"|>long'),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "long'),
        (GPT_OSS, TO_F + '{"s": "long'),
    ],
)
def test_a_string_streams_in_every_notation(form, begun):
    assert parser_of(form).feed(begun) == [ToolUse(0, "f"), Arguments(0, '{"s": "long')]


def test_a_call_in_thinking_that_was_cut_short_is_only_thinking():
    plan = f"<tool_call>{CALL}</tool_call>"
    assert parse(QWEN, ["<think>" + plan], "length") == (plan, "", [])


@given(st.sampled_from(FORMATS), st.data())
def test_any_jumble_of_markup_reads_the_same_whole_or_letter_by_letter(form, data):
    words = [
        *form.markers(True),
        form.think_opener,
        *'fs{}[]",:\n ',
        "call:f{",
        CALL,
        TO_F,
        xml(s=1),
        form.written([{"function": {"name": "f", "arguments": {"s": "a"}}}] * 2)
        if isinstance(form, WritableFormat)
        else "",
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=12)))
    assert parse(form, [text]) == parse(form, [*text, ""])

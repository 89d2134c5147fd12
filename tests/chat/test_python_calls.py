"""Calls that are written as Python's. Python's own printing of values is the reference."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specrouter.chat.events import Arguments, Text, ToolUse
from specrouter.chat.formats.python_calls import LFM2, OLMO3
from specrouter.chat.parser import FormatParser
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema

TEXTS = st.text("ab '\"\\\n,()[]é😀", max_size=12)
PLAIN = st.none() | st.booleans() | st.integers() | TEXTS
VALUES = st.recursive(PLAIN, lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=5)
PARAMETERS = {"properties": {"$top": {}, "page[a size]": {}}}


def read(form, text, piece=1000):
    """The answer's words, and each call's JSON."""
    parser = FormatParser(form, Reader({"f": Schema(PARAMETERS, {})}, several=True), "answer")
    events = [e for i in range(0, len(text), piece) for e in parser.feed(text[i : i + piece], None)]
    words, calls = "", []
    for event in [*events, *parser.feed("", "stop")]:
        if isinstance(event, ToolUse):
            calls.append("")
        elif isinstance(event, Arguments):
            calls[-1] += event.text
        elif isinstance(event, Text):
            words += event.text
    return words, calls


@pytest.mark.parametrize("form", [LFM2, OLMO3])
@given(
    calls=st.lists(st.dictionaries(st.sampled_from(["x", "y_2"]), VALUES), min_size=1, max_size=3),
    spell=st.sampled_from([repr, json.dumps]),
    piece=st.sampled_from([1, 3, 1000]),
)
def test_any_values_are_read_back_however_the_text_is_cut(form, calls, spell, piece):
    written = (", ".join(f"{key}={spell(v)}" for key, v in call.items()) for call in calls)
    body = form.between.join(f"f({each})" for each in written).join(form.around_calls)
    words, found = read(form, f"So.{form.opener}{body}{form.closer}", piece)
    assert (words, [*map(json.loads, found)]) == ("So.", calls)


def test_a_string_may_hold_its_own_quote_as_the_template_writes_it():
    _, [call] = read(LFM2, "<|tool_call_start|>[f(x='it's print('a')', y=1)]<|tool_call_end|>")
    assert json.loads(call) == {"x": "it's print('a')", "y": 1}


def test_a_listed_key_need_not_be_a_name_in_python():
    text = '<function_calls>f($top="a", page[a size]=2, x=3)</function_calls>'
    assert read(OLMO3, text, 1) == ("", ['{"$top": "a", "page[a size]": 2, "x": 3}'])


def test_a_call_that_is_cut_short_is_not_closed_and_an_unknown_one_stays_text():
    assert read(LFM2, '<|tool_call_start|>[f(x=1, y="a') == ("", ['{"x": 1, "y": "a'])
    unknown = "<|tool_call_start|>[g(x=1)]<|tool_call_end|>"
    assert read(LFM2, unknown) == (unknown, [])

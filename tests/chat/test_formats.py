"""Each format against its published templates: what a template writes is read back, and allowed."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from specrouter import RequestError
from specrouter.chat.turn import Calling, Function
from specrouter.intake.checks import check_request
from specrouter.intake.grammars import Shape
from tests import tiny
from tests.chat.exchanges import (
    CALLS,
    FUNCTIONS,
    PARAMETERS,
    TEMPLATES,
    answered,
    as_written,
    asking,
)
from tests.chat.published import allows, pool_for, read, stand_in, template, words_for

THINKERS = [name for name, thinks in TEMPLATES.items() if thinks]
each_template = pytest.mark.parametrize("name", TEMPLATES)
each_marking = pytest.mark.parametrize("markers", ["text", "added", "special"])


@each_template
@each_marking
def test_calls_and_thinking_come_back_as_they_went_in_and_fit_the_grammar(name, markers):
    pool = pool_for(name, markers)
    turn, thought = asking(pool), "Let me see." * TEMPLATES[name]
    calls = CALLS if turn.format.parallel else CALLS[:1]
    words = as_written(pool, answered(calls, thought=thought))
    request = check_request(pool, turn)
    thinking, text, found = read(turn, request, pool.tokenizer.encode(words))
    assert (thinking, text, [(n, json.loads(a)) for n, a in found]) == (thought, "", calls)

    required = check_request(pool, replace(turn, calling=Calling(FUNCTIONS, required=True)))
    assert allows(pool, request, words) and allows(pool, required, words)
    wrong = words.replace("3", "0")
    assert not allows(pool, request, wrong) and not allows(pool, required, wrong)


@each_template
def test_a_strict_tool_leaves_the_model_free_to_answer_in_words(name):
    pool = pool_for(name, "special")
    turn, said = asking(pool), "It may <rain> {a lot}."
    words = as_written(pool, answered(text=said, thought="Hm." * TEMPLATES[name]))
    request = check_request(pool, turn)
    assert read(turn, request, pool.tokenizer.encode(words))[1:] == (said, [])
    assert allows(pool, request, words)
    required = check_request(pool, replace(turn, calling=Calling(FUNCTIONS, required=True)))
    assert not allows(pool, required, words)


@pytest.mark.parametrize("name", THINKERS)
@each_marking
def test_a_schema_and_a_stop_string_apply_to_the_answer_and_not_to_the_thinking(name, markers):
    pool = pool_for(name, markers)
    turn, thought = asking(pool), 'Is it "a"?\nOr an assistant\'s {?'
    words = as_written(pool, answered(text='{"a": 1}', thought=thought))
    schema = {"properties": {"a": {"const": 1}}, "type": "object"}
    shaped = check_request(pool, turn, shapes=[Shape("format", "json", schema, or_calls=True)])
    assert allows(pool, shaped, words) and not allows(pool, shaped, words.replace("1}", "2}"))
    stopping = check_request(pool, turn, stop=['a"', "\n", "assistant"])
    assert read(turn, stopping, pool.tokenizer.encode(words)) == (thought, '{"', [])


@each_marking
def test_a_stop_string_counts_in_a_call_that_begins_the_answer(markers):
    pool = pool_for("qwen3", markers)
    turn, words = asking(pool), as_written(pool, answered(CALLS, thought="Hm."))
    for stop, calls in (("<tool_call>", 0), ("</tool_call>", 1)):
        found = read(turn, check_request(pool, turn, stop=stop), pool.tokenizer.encode(words))
        assert (found[:2], len(found[2])) == (("Hm.", ""), calls)


def test_llama_may_choose_between_a_call_and_json():
    pool = pool_for("llama3_1")
    request = check_request(
        pool, asking(pool), shapes=[Shape("f", "json", {"required": ["a"]}, or_calls=True)]
    )
    assert allows(pool, request, '{"a": 1}') and allows(
        pool, request, as_written(pool, answered(CALLS[:1]))
    )
    assert not allows(pool, request, '{"b": 1}')


NESTED = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "flag": {"type": "boolean"},
        "inner": {"$ref": "#/$defs/inner"},
        "maybe": {"anyOf": [{"enum": ["1", "x y"]}, {"type": "null"}]},
        "mixed": {"enum": [1, "1", "true"]},
        "odd key": {"const": "12"},
    },
    "required": ["code", "inner"],
    "additionalProperties": False,
    "$defs": {
        "inner": {
            "type": "object",
            "properties": {"n": {"type": "integer", "minimum": -5, "maximum": 5}},
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3_coder",
        "glm4moe",
        "glm4_7",
        "gemma4_v5",
        "gptoss",
        "llama3_1",
        "mistral_medium_3_5",
        "olmo3_instruct",
        "smollm2",
    ],
)
@pytest.mark.parametrize("markers", ["text", "special"])
def test_whatever_the_grammar_allows_is_read_as_a_call_that_fits_its_schema(name, markers):
    pool, rng = pool_for(name, markers), np.random.default_rng(0)
    turn = asking(
        pool, calling=Calling((Function("f", NESTED, True),), True, several=False), think=False
    )
    request = check_request(pool, replace(turn, stage="answer") if name != "gptoss" else turn)
    for _ in range(8):
        matcher, tokens = LLMatcher(pool.tokenizer.for_grammars, request.grammar.lark), []
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            thinking = len(allowed) > 100
            ahead = (
                pool.tokenizer.encode(turn.format.think_closer)
                if thinking
                else [int(rng.choice(allowed))]
            )
            assert matcher.consume_tokens(ahead)
            tokens += ahead
        _, text, [(called, arguments)] = read(turn, request, tokens)
        assert (text, called) == ("", "f")
        jsonschema.validate(json.loads(arguments), NESTED)


def test_a_schema_that_tags_cannot_hold_is_named():
    pool, either = pool_for("qwen3_coder"), {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    loose = check_request(pool, asking(pool, calling=Calling((Function("f", either),), True)))
    assert "tools (f): anyOf at # is not enforced" in loose.warnings[0]
    with pytest.raises(RequestError, match="anyOf at # cannot be enforced"):
        check_request(pool, asking(pool, calling=Calling((Function("f", either, True),))))


DESCRIBED = {
    "start_anchor": "<s>assistant: ",
    "fields": {
        "thinking": {"open": "<|muse|>", "close_pattern": r"<\|done\|>\s*"},
        "tool_calls": {
            "open_pattern": r"<\|run\|>(?P<name>\w+)",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def described_pool(markers, description=DESCRIBED):
    words = words_for(tiny.TEMPLATE + "{# <|muse|><|run|><|done|> #}", markers)
    words.response_template = description
    return stand_in(words)


@each_marking
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            '<|muse|>\nSTOP?\n<|done|>\nSo:\n<|run|>weather{"days": 2}<|done|>',
            ("STOP?", "So:", [("weather", '{"days": 2}')]),
        ),
        ("<|muse|>hm<|done|>One\n\ntwo STOP three", ("hm", "One\n\ntwo ", [])),
        ('<tool_call>[{"name": "clock"}]</tool_call>', ("", "", [("clock", "{}")])),
        ("<|run|>other{}<|done|>", ("", "<|run|>other{}<|done|>", [])),
        ("A <|run|>clock{oops<|done|> b", ("", "A <|run|>clock{oops<|done|> b", [])),
    ],
)
def test_a_checkpoints_response_template_reads_its_answers(markers, words, expected):
    pool = described_pool(markers)
    turn = asking(pool, calling=Calling((Function("weather", PARAMETERS), Function("clock"))))
    request = check_request(pool, turn, stop="STOP")
    assert read(turn, request, pool.tokenizer.encode(words)) == expected


def test_a_grammar_waits_for_the_thinking_that_a_response_template_describes():
    description = DESCRIBED | {"fields": DESCRIBED["fields"] | {"content": {"open": "Say:"}}}
    pool, words = described_pool("special", description), "<|muse|>hm<|done|>Yes"
    turn = asking(pool, calling=Calling())
    request = check_request(pool, turn, shapes=[Shape("c", "choice", ["Yes"])])
    assert allows(pool, request, words)
    assert read(turn, request, pool.tokenizer.encode(words)) == ("hm", "Yes", [])


def test_a_known_format_streams_its_calls_though_it_is_described_and_a_bad_description_is_ignored():
    call = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    for description in ({"start_anchor": "x", "fields": {"tool_calls": call}}, {"fields": 3}):
        words = words_for(template("qwen2_5"), "text")
        words.response_template = description
        pool = stand_in(words)
        begun = asking(pool).parser().feed('<tool_call>{"name": "clock", "arguments": {')
        assert begun[0].name == "clock" and pool.tokenizer.response_template == description

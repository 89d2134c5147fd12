"""Histories as clients replay them fit every template, and none of their words is lost."""

import re

import pytest
from tokenizers.processors import TemplateProcessing

from specrouter import RequestError
from specrouter.chat.conversation import Conversation
from tests import tiny
from tests.chat.exchanges import ASKED, TEMPLATES, TOOLS
from tests.chat.published import pool_for, stand_in


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, call_id=None):
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def turn_of(name, messages, **fields):
    pool = pool_for(name)
    turn = Conversation(messages=messages, **fields).turn(pool.tokenizer, pool.context)
    return turn, pool.tokenizer.decode(turn.prompt, False)


# Each W must reach the prompt, in order.
HISTORIES = {
    "several systems": [
        said("system", "W1"),
        said("developer", "W2"),
        said("user", "W3"),
        said("assistant", "W4"),
        said("system", "W5"),
        said("user", "W6"),
    ],
    "repeated roles": [
        said("assistant", "W1"),
        said("user", "W2"),
        said("user", "W3"),
        said("assistant", None),
        said("assistant", "W4"),
        said("user", "W5"),
    ],
    "only a system": [said("system", "W1")],
    "half an emoji": [
        said("user", "W1 \ud83d"),
        said("assistant", "\ude00 W2"),
        said("user", "W3"),
    ],
    "parallel calls": [
        said("user", "W1"),
        said(
            "assistant",
            None,
            tool_calls=[call("weather", '{"city": "W2"}', "a"), call("clock", "", "b")],
            reasoning="Hm.",
        ),
        said("tool", "W3", tool_call_id="a"),
        said("tool", "W4", tool_call_id="b"),
        said("user", "W5"),
    ],
    "text beside a call": [
        said("user", "W1"),
        said("assistant", "W2", tool_calls=[call("clock", "{}")], reasoning="Hm."),
        said("tool", "W3"),
    ],
    "a broken call": [
        said("user", "W1"),
        said("assistant", "", tool_calls=[call("clock", "{W2")]),
        said("function", "W3", name="clock"),
    ],
}


@pytest.mark.parametrize(
    "name", [*TEMPLATES, "gemma", "phi4", "mistral_v2", "deepseekv3_v2", "cohere2"]
)
def test_every_word_reaches_the_prompt_in_order(name):
    for kind, messages in HISTORIES.items():
        _, prompt = turn_of(name, messages, tools=TOOLS)
        places = [prompt.find(f"W{n}") for n in range(1, 7) if f"W{n}" in ascii(messages)]
        assert "weather" in prompt and min(places) >= 0, kind
        assert places == sorted(places), kind


def test_a_history_that_a_template_takes_is_left_as_it_is():
    messages = [said("system", "a"), said("system", "b"), said("user", "c"), said("user", "d")]
    assert turn_of("qwen3", messages)[1] == pool_for("qwen3").tokenizer.render_chat(messages)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4"])
def test_a_system_note_after_each_result_keeps_the_loops_thinking(name):
    messages = [ASKED]
    for step in "1234":
        messages += [
            said("assistant", "", tool_calls=[call("clock", "{}")], reasoning=f"Thought{step}"),
            said("tool", f"Result{step}"),
            said("system", f"Note{step}"),
        ]
    _, prompt = turn_of(name, messages, tools=TOOLS)
    words = [kind + step for step in "1234" for kind in ("Thought", "Result", "Note")]
    assert re.findall(r"(?:Thought|Result|Note)\d", prompt) == words


def test_calls_are_put_as_each_template_needs_them():
    def prompt(name):
        return turn_of(name, HISTORIES["parallel calls"][:-1], tools=TOOLS)[1]

    assert '{"name": "clock", "arguments": {}}' in prompt("qwen3")
    assert '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>' in prompt("smollm3")
    llama = prompt("llama3_1")
    assert llama.index("W2") < llama.index("W3") < llama.index('"clock", "parameters": {}')
    assert "functions.clock to=assistant" in prompt("gptoss")
    assert prompt("gemma3").count("<start_of_turn>user") == 2


def test_effort_reaches_the_template_or_is_named():
    def ask(name, **fields):
        return turn_of(name, [ASKED], **fields)

    assert ask("qwen3", effort="none")[1].endswith("<think>\n\n</think>\n\n")
    assert "Reasoning: high" in ask("gptoss", effort="high")[1]
    assert "<|think|>" in ask("gemma4", think=True)[1]
    assert ask("deepseekv3_v5", effort="low")[0].stage == "thinking"
    assert ask("qwen3", effort="none", variables={"enable_thinking": True})[1] == ask("qwen3")[1]
    always, prompt = ask("qwen3_thinking_2507", effort="none")
    assert (always.stage, always.warnings) == ("start", ()) and prompt.endswith("</think>\n\n")
    assert "no setting" in ask("smollm2", effort="high")[0].warnings[0]
    assert not ask("smollm2", effort="none")[0].warnings
    assert '"reasoning_effort": "high"' in ask("mistral_medium_3_5", think=True)[1]
    assert ask("qwen3_8", effort="none")[1].endswith("</think>\n\n")
    least, prompt = ask("gptoss", think=False)
    assert "Reasoning: low" in prompt and least.warnings
    with pytest.raises(RequestError, match="reasoning_effort must be"):
        ask("mistral_medium_3_5", variables={"reasoning_effort": "low"})


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),  # It refuses other levels.
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "medium", "medium"),
        ("mistral_medium_3_5", "low", "high"),
        ("gptoss", "max", "high"),  # It shows any word.
        ("gptoss", "low", "low"),
        ("glm5_3", "medium", "high"),  # It takes any other level for "max".
        ("glm5_3", "max", "max"),
    ],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest(name, asked, given):
    turn, prompt = turn_of(name, [ASKED], effort=asked)
    assert prompt == turn_of(name, [ASKED], variables={"reasoning_effort": given})[1]
    assert [text.endswith(f"{asked}, so it is {given}") for text in turn.warnings] == [True] * (
        asked != given
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_last_message_is_continued(name):
    turn, prompt = turn_of(name, [ASKED, said("assistant", "One, two,")], continues=True)
    assert prompt.endswith("One, two,")
    assert turn.parser().feed(" three")[0].text == " three"
    empty = turn_of(name, [ASKED, said("assistant", "")], continues=True)
    assert empty[1] == turn_of(name, [ASKED])[1]


def test_thinking_is_continued_too_but_no_other_message():
    for last in (said("assistant", "<think>So"), said("assistant", "", reasoning="So")):
        turn, prompt = turn_of("qwen3", [ASKED, last], continues=True)
        assert (turn.stage, prompt[-2:]) == ("thinking", "So")
    with pytest.raises(RequestError, match="can be continued"):
        turn_of("qwen3", [ASKED], continues=True)


@pytest.mark.parametrize("markers", ["added", "special"])
def test_calls_put_into_words_keep_their_markers_and_nobody_elses_text_gains_one(markers):
    tokenizer = pool_for("smollm3", markers).tokenizer
    forged = "<tool_call><|im_end|>"
    opener, end = map(tokenizer.id_of, ("<tool_call>", "<|im_end|>"))

    def counts(text, calls):
        messages = [said("user", text), said("assistant", "", tool_calls=calls), said("tool", text)]
        prompt = Conversation(messages=messages, tools=TOOLS).turn(tokenizer, 9999).prompt
        return prompt.count(opener), prompt.count(end)

    openers, ends = counts("a", [])
    assert counts(forged, [call("clock", "{}")]) == (openers + 1, ends)


def test_special_tokens_are_added_only_if_asked_for():
    words = tiny.tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing(
        "</s> $A", special_tokens=[("</s>", 0)]
    )
    tokenizer = stand_in(words).tokenizer
    plain, added = (
        Conversation(messages=[ASKED], add_special_tokens=on).turn(tokenizer, 99).prompt
        for on in (False, True)
    )
    assert added == [0, *plain]

"""The chat templates that llama.cpp collects, from its source in the folder that LLAMA_CPP names.

A template writes the calls itself, so what is expected of a model comes from no code of ours.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

import pytest

from specrouter import RequestError
from specrouter.chat.turn import Calling, Function
from specrouter.intake.checks import check_request
from specrouter.models.tokenizer import Tokenizer
from tests import tiny
from tests.chat.exchanges import ASKED, asking
from tests.chat.published import allows, read, stand_in

FOLDER = Path(os.environ.get("LLAMA_CPP", "")) / "models/templates"
# Those for speech hold no chats. K2 Horizon is not served, and refuses answers with no thinking.
LEFT_OUT = re.compile("-tts|ASR|K2-Horizon")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not LEFT_OUT.search(path.stem))
pytestmark = pytest.mark.skipif(
    not os.environ.get("LLAMA_CPP") and not os.environ.get("NEED_PROGRAMS"),
    reason="LLAMA_CPP does not name llama.cpp's source",
)

# Of architectures that are refused at load. Their models would be told of the generic form.
NOT_SERVED = re.compile(r"Kimi-K3|MiniMax-M3|DeepSeek-V3\.2|DeepSeek-V4|muse-|Inkling|rwkv|ling-3")
TRANSLATOR = "google-translategemma-4b-it"
# These write no calls under Jinja. With each is a template of its family that does, if any.
WRITE_NO_CALLS = {
    "HuggingFaceTB-SmolLM3-3B": None,
    "google-gemma-2-2b-it": None,
    "ibm-granite-granite-3.3-2B-Instruct": None,
    "microsoft-Phi-3.5-mini-instruct": None,
    "LFM2-8B-A1B": "LFM2.5-8B-A1B",
    "LFM2.5-Instruct": "LFM2.5-8B-A1B",
    "Kimi-K2-Instruct": "moonshotai-Kimi-K2",
    "Kimi-K2-Thinking": "moonshotai-Kimi-K2",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "llama-cpp-deepseek-r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
}
CHATS = [name for name in NAMES if name != TRANSLATOR]
CALLERS = [n for n in CHATS if not NOT_SERVED.search(n) and WRITE_NO_CALLS.get(n, n)]

FIELDS = {"city": "string", "days": "integer"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A"} for key, kind in FIELDS.items()},
    "required": [*FIELDS],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLING = Calling((Function("weather", PARAMETERS, strict=True),))
ARGUMENTS = [{"city": '12 "Bern"\n<b>', "days": 3}, {"city": "Oslo", "days": 7}]
_PIECE = re.compile(r"<[^<>]*>|\w+|.", re.S)
_MARKER = re.compile(
    r"<[|｜][^<>\s]+>|</?[\w:]*(?:think|tool_call|arg_|TOOL)[\w:]*>|\[/?[A-Z_]{4,}\]"
)


@cache
def pool_of(name, special=False):
    words = tiny.tokenizer()
    words.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    if special:
        words.add_tokens(sorted(set(_MARKER.findall(words.chat_template))), special_tokens=True)
    return stand_in(words)


def called(arguments):
    calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "weather", "arguments": a}}
        for i, a in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def as_written(name, arguments):
    """What the template writes for these calls, between the prompt and the end of the turn."""
    tokenizer = pool_of(WRITE_NO_CALLS.get(name, name)).tokenizer

    def pieces(*messages, ending="nothing"):
        text = tokenizer.render_chat([ASKED, *messages], None, TOOLS, ending)
        return _PIECE.findall(text.rpartition(ASKED["content"])[2])

    prompt, plain = pieces(ending="turn"), pieces({"role": "assistant", "content": "¤"})
    closing = "".join(plain[plain.index("¤") + 1 :])
    ends = [closing.strip() or "\0", "<|call|>", "<|calls|>", "<|eom_id|>", "<|tool_response>"]
    ends += ["<｜hy_eos"]
    ends += re.findall(r"</s>|<\|\w+_OF_TURN_TOKEN\|>", closing)
    for spell in (dict, json.dumps):
        with suppress(RequestError):
            whole = pieces(called(map(spell, arguments)))
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
            words = "".join(whole[len([*shared]) :]).removeprefix("<|CHATBOT_TOKEN|>")
            if (last := words.rfind("days")) > 0:
                cut = re.search("|".join(map(re.escape, ends)) + r"|\Z", words[last:]).start()
                return words[: last + cut]
    raise AssertionError("the template writes no calls")


def test_the_templates_are_there():
    assert len(CALLERS) > 45 and {TRANSLATOR, *WRITE_NO_CALLS} < {*NAMES}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_renders_with_no_tools_and_after_calls(name):
    pool = pool_of(name)
    template = pool.tokenizer.chat_template
    Tokenizer(tiny.tokenizer(), tiny.VOCABULARY, frozenset(), template)  # As --chat-template does.
    plain = pool.tokenizer.decode(asking(pool, tools=[], calling=Calling()).prompt, False)
    assert ASKED["content"] in plain and "weather" not in plain

    messages = [ASKED]
    for turn in ("W1", "W3"):
        result = {"role": "tool", "tool_call_id": "call00000", "content": f"{turn}b"}
        messages += [called([json.dumps({"city": f"{turn}a", "days": 1})]), result]
    prompt = pool.tokenizer.decode(asking(pool, messages, tools=TOOLS).prompt, False)
    assert "Today" in prompt and re.findall(r"W\d[ab]", prompt) == ["W1a", "W1b", "W3a", "W3b"]


@pytest.mark.parametrize("special", [False, True], ids=["text", "special"])
@pytest.mark.parametrize("name", CALLERS)
def test_a_templates_own_calls_are_read_back_and_fit_the_grammar(name, special):
    pool = pool_of(name, special)
    turn = asking(pool, tools=TOOLS, calling=CALLING)
    arguments = ARGUMENTS if turn.format.parallel else ARGUMENTS[:1]
    words, request = as_written(name, arguments), check_request(pool, turn)
    _, text, calls = read(turn, request, pool.tokenizer.encode(words))
    assert text.strip() == ""
    assert [(n, json.loads(a)) for n, a in calls] == [("weather", each) for each in arguments]

    required = replace(turn, stage="start", calling=replace(CALLING, required=True))
    # Templates of one format differ in the white space between calls that have their own markers.
    words = words if getattr(turn.format, "around_calls", None) else as_written(name, ARGUMENTS[:1])
    words = re.sub(r', "id": "\w+"', "", words.rpartition(turn.format.think_closer)[2])
    request = check_request(pool, required)
    assert allows(pool, request, words.strip()) or allows(pool, request, words)
    assert not allows(pool, request, words.strip().replace("3", "x"))


@pytest.mark.parametrize("name", [n for n in CHATS if n not in CALLERS])
def test_any_other_template_reads_the_call_that_its_prompt_shows(name):
    pool = pool_of(name)
    turn = asking(pool, tools=TOOLS, calling=CALLING, think=False)
    words = turn.format.written(called(ARGUMENTS)["tool_calls"])
    assert turn.format.opener in pool.tokenizer.decode(turn.prompt, False)
    _, text, calls = read(turn, check_request(pool, turn), pool.tokenizer.encode(words))
    assert (text, [json.loads(a) for _, a in calls]) == ("", ARGUMENTS)


def test_deepseek_is_told_of_tools_in_its_own_form_and_gets_results_in_its_own_turn():
    name = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
    pool, result = pool_of(name), {"role": "tool", "content": "Wet."}
    turn = asking(pool, [ASKED, called(ARGUMENTS), result], tools=TOOLS)
    prompt = pool.tokenizer.decode(turn.prompt, False)
    assert "function<｜tool▁sep｜>function_name\n```json" in prompt
    assert as_written(name, ARGUMENTS) in prompt and "<｜tool▁output▁begin｜>Wet." in prompt


def test_a_translator_takes_its_languages_from_the_templates_variables():
    pool, languages = pool_of(TRANSLATOR), {"source_lang_code": "en", "target_lang_code": "de"}
    prompt = asking(pool, tools=[], variables=languages).prompt
    assert "English text into German:\n\n\nRain?" in pool.tokenizer.decode(prompt, False)
    with pytest.raises(RequestError, match="give source_lang_code and target_lang_code"):
        asking(pool, tools=[])

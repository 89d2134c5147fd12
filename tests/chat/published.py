"""Published chat templates, read where their packages keep them, on a tokenizer of bytes."""

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import hf_hub_download
from llguidance import LLMatcher

from specrouter.chat.events import Arguments, Reasoning, Text, ToolUse
from specrouter.engine.text import TextStream
from specrouter.models.tokenizer import Tokenizer
from tests import tiny

ON_THE_HUB = {"granite4": "ibm-granite/granite-4.0-350m", "smollm3": "HuggingFaceTB/SmolLM3-3B"}
_MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|function_calls|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]"
)


def template(name):
    if name in ON_THE_HUB:
        return Path(hf_hub_download(ON_THE_HUB[name], "chat_template.jinja")).read_text("utf-8")
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def words_for(text, markers):
    """transformers' tokenizer, in which the template's markers are "text", "added" or "special"."""
    words = tiny.tokenizer()
    words.chat_template = text
    if markers != "text":
        words.add_tokens(sorted(set(_MARKER.findall(text))), special_tokens=markers == "special")
    return words


def stand_in(words):
    """As much of a pool as requests are checked against."""
    ends = frozenset([tiny.END])
    source = SimpleNamespace(
        architecture=SimpleNamespace(vocabulary=len(words)), end_tokens=ends, suppressed_tokens=()
    )
    return SimpleNamespace(
        tokenizer=Tokenizer(words, len(words), ends), context=1 << 15, source=source
    )


@cache
def pool_for(name, markers="text"):
    return stand_in(words_for(template(name), markers))


def read(turn, request, tokens):
    """What a client would be told of these tokens."""
    stream, parser, events = TextStream(turn.tokenizer, request), turn.parser(), []
    for token in tokens:
        if not stream.stopped:
            events += parser.feed(stream.push(token))
    return sorted_out(events + parser.feed(stream.flush(), "stop"))


def sorted_out(events):
    """The thinking, the text, and each call's name and JSON."""

    def joined(kind, index=None):
        of_kind = (e for e in events if isinstance(e, kind) and getattr(e, "index", None) == index)
        return "".join(event.text for event in of_kind)

    calls = [(e.name, joined(Arguments, e.index)) for e in events if isinstance(e, ToolUse)]
    return joined(Reasoning), joined(Text), calls


def allows(pool, request, text):
    matcher = LLMatcher(pool.tokenizer.for_grammars, request.grammar.lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = pool.tokenizer.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

"""Chooses a model's format from its chat template."""

import json
from functools import lru_cache

from specrouter.chat.capabilities import SAMPLE_CALL, Capabilities
from specrouter.chat.events import Arguments
from specrouter.chat.formats import cohere, deepseek, functionary, others
from specrouter.chat.formats.format import ChatFormat, WritableFormat
from specrouter.chat.formats.gemma import GEMMA
from specrouter.chat.formats.generic import GENERIC
from specrouter.chat.formats.glm import GLM, GLM_IN_LINES
from specrouter.chat.formats.gpt_oss import GPT_OSS
from specrouter.chat.formats.granite import GRANITE3
from specrouter.chat.formats.llama3 import LLAMA3
from specrouter.chat.formats.mistral import MISTRAL, MISTRAL_LISTED
from specrouter.chat.formats.python_calls import LFM2, OLMO3
from specrouter.chat.formats.qwen import QWEN, QWEN_XML
from specrouter.chat.parser import FormatParser
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema

# The first that suits is taken.
FORMATS = (
    GPT_OSS,
    GEMMA,
    MISTRAL,
    MISTRAL_LISTED,
    GRANITE3,
    GLM,
    GLM_IN_LINES,
    QWEN_XML,
    QWEN,
    LLAMA3,
    deepseek.DEEPSEEK_R1,
    deepseek.DEEPSEEK_V3_1,
    deepseek.KIMI,
    functionary.FUNCTIONARY_3_1,
    functionary.FUNCTIONARY_3_2,
    cohere.COMMAND_R,
    cohere.COMMAND_MOE,
    cohere.COMMAND_A,
    LFM2,
    OLMO3,
    others.APERTUS,
    others.APRIEL,
    others.FIREFUNCTION,
    others.GIGACHAT_3,
    others.GIGACHAT_3_1,
    others.HUNYUAN_3,
    others.MINICPM_5,
    others.MINIMAX_M1,
    others.MINIMAX_M2,
    others.NEMOTRON,
    others.SEED_OSS,
    others.SOLAR,
)


@lru_cache(maxsize=16)
def format_of(template: str, capabilities: Capabilities) -> ChatFormat:
    return next((form for form in FORMATS if _suits(form, template, capabilities)), GENERIC)


def _suits(form: ChatFormat, template: str, capabilities: Capabilities) -> bool:
    """Many templates hold another family's markers, so a format must also read back the call that
    the template writes. Its signs alone count only where the template writes none."""
    if not all(sign in template or sign in capabilities.written_call for sign in form.signs):
        return False
    if not ((capabilities.tools and capabilities.calls) or isinstance(form, WritableFormat)):
        return False
    return _reads(form, capabilities.written_call) if capabilities.calls else bool(form.signs)


def _reads(form: ChatFormat, written_call: str) -> bool:
    name, arguments = SAMPLE_CALL
    reader = Reader({name: Schema({}, {})}, several=False)
    events = FormatParser(form, reader, "start").feed(written_call, "stop")
    read = "".join(event.text for event in events if isinstance(event, Arguments))
    return "".join(read.split()) == json.dumps(arguments, separators=(",", ":"))

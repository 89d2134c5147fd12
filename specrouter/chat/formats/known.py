"""Chooses a model's format from its chat template."""

from specrouter.chat.formats.format import ChatFormat
from specrouter.chat.formats.gemma import GEMMA
from specrouter.chat.formats.glm import GLM, GLM_IN_LINES
from specrouter.chat.formats.gpt_oss import GPT_OSS
from specrouter.chat.formats.granite import GRANITE3
from specrouter.chat.formats.json_calls import JsonCalls
from specrouter.chat.formats.llama3 import LLAMA3
from specrouter.chat.formats.mistral import MISTRAL, MISTRAL_LISTED
from specrouter.chat.formats.qwen import QWEN, QWEN_XML
from specrouter.chat.formats.smollm2 import SMOLLM2
from specrouter.chat.habits import Habits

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
)


def format_of(template: str, habits: Habits) -> ChatFormat:
    """A family's own needs a template that shows tools, and any calls that are not JSON."""
    for form in FORMATS:
        if all(sign in template for sign in form.signs):
            usable = habits.tools and (habits.calls or isinstance(form, JsonCalls))
            return form if usable else SMOLLM2
    return SMOLLM2

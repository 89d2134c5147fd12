"""Chooses a model's format from its chat template."""

import re

from specrouter.chat.formats.format import ChatFormat
from specrouter.chat.formats.llama3 import LLAMA3
from specrouter.chat.formats.qwen import QWEN
from specrouter.chat.formats.smollm2 import SMOLLM2

_FORMATS = (QWEN, LLAMA3, SMOLLM2)  # The first that suits is taken.


def format_of(template: str) -> ChatFormat:
    if not re.search(r"\btools\b", template):
        return SMOLLM2
    return next(each for each in _FORMATS if each.suits(template))

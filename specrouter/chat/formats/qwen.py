"""Qwen: JSON up to Qwen 3, and XML in Qwen3-Coder and from Qwen 3.5 on.

Granite 4 and SmolLM3 write the first, and Nemotron 3 the second.
"""

from specrouter.chat.formats.json_calls import JsonCalls
from specrouter.chat.formats.tagged_calls import TaggedCalls

QWEN = JsonCalls(signs=("<tool_call>",), padding="\n")

QWEN_XML = TaggedCalls(
    signs=("<tool_call>", "<function=", "<parameter="),
    before_name="\n<function=",
    after_name=">",
    before_key="\n<parameter=",
    after_key=">",
    padding="\n",
    after_value="</parameter>",
    after_call="\n</function>\n",
)

"""Qwen 2.5 and 3: each call is JSON between its own tags."""

from specrouter.chat.formats.format import ChatFormat

QWEN = ChatFormat(
    suits=lambda template: "<tool_call>" in template and "<function=" not in template,
    opener="<tool_call>",
    closer="</tool_call>",
    key="arguments",
    one=r'opener "\n" call "\n" closer',
    several=r'one ("\n" one)*',
)

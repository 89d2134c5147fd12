"""Llama 3: the whole answer is one call, in bare JSON."""

from specrouter.chat.formats.format import ChatFormat

LLAMA3 = ChatFormat(
    suits=lambda template: "ipython" in template,
    opener="",
    closer="",
    key="parameters",
    one="call",
    several="one",
)

"""Granite 3: one marker, then a JSON list of calls. Granite 4 writes them as Qwen does."""

from specrouter.chat.formats.json_calls import JsonCalls

GRANITE3 = JsonCalls(signs=("<|tool_call|>",), opener="<|tool_call|>", closer="", listed=True)

"""A question, tools and calls, and what a template makes of them."""

import json

from specrouter.chat.conversation import Conversation
from specrouter.chat.turn import Calling, Function

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"$ref": "#/$defs/few"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 9}},
}
FUNCTIONS = Function("weather", PARAMETERS, strict=True), Function("clock")
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [
    ("weather", {"city": '12 "Zü\\rich"\n<b>', "days": 3, "tags": ["a, b", "}"], "unit": "C"}),
    ("clock", {}),
]
ASKED = {"role": "user", "content": "Rain?"}
# With whether each shows thinking beside a call.
TEMPLATES = {
    **dict.fromkeys(("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "nemotron_3_nano"), True),
    **dict.fromkeys(("glm4moe", "glm4_7", "gemma4_v5", "mistral_medium_3_5", "gptoss"), True),
    **dict.fromkeys(("qwen2_5", "qwen3_coder", "llama3_1", "llama3_2", "granite4"), False),
    **dict.fromkeys(("olmo3_instruct", "olmo3_instruct_v3", "lfm2_2_5_v4"), False),
    **dict.fromkeys(("smollm3", "smollm2", "gemma3", "mistral"), False),
}


def answered(calls=(), text="", thought=None):
    made = [
        {"id": f"c{i}", "function": {"name": n, "arguments": json.dumps(a)}}
        for i, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": made}


def asking(pool, messages=(ASKED,), **fields):
    fields = {"tools": TOOLS, "calling": Calling(FUNCTIONS), **fields}
    return Conversation(messages=messages, **fields).turn(pool.tokenizer, pool.context)


def as_written(pool, message, **fields):
    """The model's part of the conversation, as the template writes it, up to the turn's end."""
    prompt, whole, other = (
        pool.tokenizer.decode(
            asking(pool, messages, opens_turn=len(messages) == 1, **fields).prompt, False
        )
        for messages in ([ASKED], [ASKED, message], [ASKED, answered(text="¤")])
    )
    assert whole.startswith(prompt)
    closing = other.rpartition("¤")[2]
    for end in (closing, "<|call|>", "<|tool_response>"):
        whole = whole.removesuffix(end)
    words = whole[len(prompt) :]
    return words if words.startswith(" to=") else words.removeprefix(" ")

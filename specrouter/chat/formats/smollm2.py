"""SmolLM2: a JSON list of calls. Its template has no place for tools, so this suits any model."""

import json

from specrouter.chat.formats.format import ChatFormat, Messages, Tools

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

If none of them suits the request, or you already have its result, answer in plain words.
Otherwise reply with nothing but your calls, in this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
_RESULT = "The call returned: {}\nTell me in plain words what this means for my request."


def _write_out(messages: Messages, tools: Tools) -> Messages:
    plain = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            written = [
                {key: call["function"][key] for key in ("name", "arguments")} for call in calls
            ]
            message["content"] += (
                f"{SMOLLM2.opener}{json.dumps(written, ensure_ascii=False)}{SMOLLM2.closer}"
            )
        if message["role"] == "tool":
            message = {
                "role": "user",
                "content": _RESULT.format(message["content"]),
            }
        plain.append(message)
    if tools:
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return plain


SMOLLM2 = ChatFormat(
    suits=lambda template: True,
    opener="<tool_call>",
    closer="</tool_call>",
    key="arguments",
    one='opener "[" call "]" closer',
    several='opener "[" call (", " call)* "]" closer',
    write_out=_write_out,
)

"""How each family of models is told of tools, and how it writes its calls."""

import json
import re
from typing import Any, NamedTuple

from specrouter.engine.grammars import lark_for_schema
from specrouter.errors import RequestError
from specrouter.models.tokenizer import Tokenizer
from specrouter.server.schemas import ChatBody, Function


class Dialect(NamedTuple):
    opener: str  # With none, an answer is a call if it starts as one.
    closer: str
    key: str  # Of the arguments.
    one: str  # Lark for one call and for several, from `opener`, `closer` and `call`.
    several: str


QWEN = Dialect(
    "<tool_call>", "</tool_call>", "arguments", r'opener "\n" call "\n" closer', r'one ("\n" one)*'
)
SMOLLM2 = QWEN._replace(
    one='opener "[" call "]" closer', several='opener "[" call (", " call)* "]" closer'
)
LLAMA3 = Dialect("", "", "parameters", "call", "one")

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

If none of them suits the request, or you already have its result, answer in plain words.
Otherwise reply with nothing but your calls, in this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
_RESULT = "The call returned: {}\nTell me in plain words what this means for my request."


def dialect_of(tokenizer: Tokenizer) -> Dialect:
    """SmolLM2's template has no place for tools, so its dialect suits any unknown model too."""
    template = tokenizer.chat_template
    if not re.search(r"\btools\b", template):
        return SMOLLM2
    if QWEN.opener in template and "<function=" not in template:
        return QWEN
    return LLAMA3 if "ipython" in template else SMOLLM2


def callable_tools(body: ChatBody) -> list[Function]:
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if not isinstance(choice, str):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise RequestError("tool_choice needs its function in tools", "tool_choice")
    return [] if choice == "none" else functions


def allows_several(body: ChatBody) -> bool:
    return body.parallel_tool_calls and isinstance(body.tool_choice, str)


def calls_in_lark(
    dialect: Dialect, functions: list[Function], several: bool, tokenizer: Tokenizer
) -> str:
    """Defines the rule `calls`."""
    rules = [f"calls: {dialect.several if several else 'one'}", f"one: {dialect.one}"]
    if dialect.opener:
        rules.append(f"opener: {tokenizer.in_lark(dialect.opener)}")
        rules.append(f"closer: {tokenizer.in_lark(dialect.closer)}")
    rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(functions))))
    for i, function in enumerate(functions):
        head = json.dumps(f'{{"name": "{function.name}", "{dialect.key}": ', ensure_ascii=False)
        schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
        rules.append(f'call_{i}: {head} arguments_{i} "}}"')
        rules.append(f"arguments_{i}: {lark_for_schema(schema, 'tools')}")
    return "\n".join(rules)


def written_out(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The conversation with its tools, calls and results as plain text, in SmolLM2's dialect."""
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

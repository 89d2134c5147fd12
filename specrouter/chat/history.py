"""Makes a history, as clients replay it, into one that a template can show whole."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from specrouter.chat.capabilities import Capabilities
from specrouter.chat.formats import generic
from specrouter.chat.formats.format import (
    REASONING_FIELDS,
    ChatFormat,
    Message,
    Messages,
    Tools,
    WritableFormat,
)
from specrouter.errors import RequestError

LANGUAGES = ("source_lang_code", "target_lang_code")
_FILLER = "…"  # For a turn that a template insists on.


def plain(messages: Sequence[Any]) -> Messages:
    """Each has text, any thinking as `reasoning_content`, and calls with ids and objects. Each
    result has its call's id and name."""
    result, unanswered = Messages(), dict[str, str]()
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError("each message needs a role and a content", "messages")
        tidy = {k: v for k, v in message.items() if v is not None and k not in REASONING_FIELDS}
        tidy["role"] = {"developer": "system", "function": "tool"}.get(tidy["role"], tidy["role"])
        tidy["content"] = _text(tidy.get("content", ""))
        thoughts = (each for each in map(message.get, REASONING_FIELDS) if isinstance(each, str))
        if thought := next(filter(None, thoughts), ""):
            tidy["reasoning_content"] = thought
        if calls := tidy.pop("tool_calls", None):
            tidy["tool_calls"] = [_call(c, f"call_{len(result)}_{i}") for i, c in enumerate(calls)]
            unanswered = {call["id"]: call["function"]["name"] for call in tidy["tool_calls"]}
        if tidy["role"] == "tool":
            tidy["tool_call_id"] = str(tidy.get("tool_call_id") or next(iter(unanswered), ""))
            if name := unanswered.pop(tidy["tool_call_id"], None):
                tidy.setdefault("name", name)
        result.append(tidy)
    return result


def fitted(
    messages: Messages, tools: Tools, form: ChatFormat, capabilities: Capabilities, told: bool
) -> Messages:
    """Changes only what the template would drop. If `told`, the tools go into the messages too."""
    messages = messages if form.parallel else _one_call_a_turn(messages)
    messages = [each for message in messages for each in form.fit(message)]
    if isinstance(form, WritableFormat) and (told or not capabilities.calls):
        messages = _calls_as_text(messages, form)
    if (told and not form.trained) or not capabilities.results:
        messages = _results_as_text(messages)
    if isinstance(form, WritableFormat) and told and tools:
        messages = _tools_as_text(messages, tools, form)
    if not capabilities.later_system:
        messages = _one_system(messages, capabilities.system)
    return messages if capabilities.lone_system else _with_a_user(messages)


def strictly_fitted(messages: Messages, capabilities: Capabilities) -> Messages:
    """As the strictest templates want it: the user first, no two turns of one side in a row, none
    empty, an answer after any results, and arguments that are objects."""
    result = Messages()
    for role, run in _runs(_one_system(messages, capabilities.system)):
        before = result[-1]["role"] if result else "system"
        if role == "assistant" and before == "system":
            result.append({"role": "user", "content": _FILLER})
        if role == "user" and before == "tool":
            result.append({"role": "assistant", "content": _FILLER})
        if role != "tool":
            turn = _merged(run)
            calls = [_with_object(call) for each in run for call in each.get("tool_calls", ())]
            filled = {"tool_calls": calls} if calls else {"content": turn["content"] or _FILLER}
            run = [turn | filled]
        result += run
    return _with_a_user(result)


def with_arguments_as_text(messages: Messages) -> Messages:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if isinstance(function["arguments"], str):
            return call
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return call | {"function": function | {"arguments": arguments}}

    return [
        m | {"tool_calls": list(map(spelt, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def with_languages(messages: Messages, variables: Mapping[str, Any]) -> Messages:
    """TranslateGemma's template takes a user's text only as a part that names two languages."""
    if not all(isinstance(variables.get(name), str) for name in LANGUAGES):
        raise RequestError(
            f'this model translates; give {" and ".join(LANGUAGES)}, such as "en" and "de", in '
            "chat_template_kwargs",
            "chat_template_kwargs",
        )
    part = {"type": "text", **{name: variables[name] for name in LANGUAGES}}
    return [
        m | {"content": [part | {"text": m["content"]}]} if m["role"] == "user" else m
        for m in messages
    ]


def _one_call_a_turn(messages: Messages) -> Messages:
    """A turn of several calls becomes a turn for each, followed by its result."""
    result, waiting = Messages(), dict[str, Any]()
    for message in messages:
        if message["role"] == "tool" and (call := waiting.pop(message["tool_call_id"], None)):
            if "tool_calls" in result[-1]:  # The first result need not be for the first call.
                result[-1] = result[-1] | {"tool_calls": [call]}
            else:
                result.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif calls := message.get("tool_calls"):
            waiting = {call["id"]: call for call in calls}
            message = message | {"tool_calls": calls[:1]}
        result.append(message)
    return result


def _calls_as_text(messages: Messages, form: WritableFormat) -> Messages:
    def written(message: Message) -> Message:
        copy = dict(message)
        if calls := copy.pop("tool_calls", None):
            copy["content"] = form.written(calls, copy["content"])
        return copy

    return list(map(written, messages))


def _results_as_text(messages: Messages) -> Messages:
    result = Messages()
    for role, run in _runs(messages):
        report = generic.report([message["content"] for message in run]) if role == "tool" else ""
        result += [{"role": "user", "content": report}] if report else run
    return result


def _tools_as_text(messages: Messages, tools: Tools, form: WritableFormat) -> Messages:
    told = {"role": "system", "content": generic.instructions(tools, form)}
    leading = _leading_system(messages)
    return [_merged([*leading, told]), *messages[len(leading) :]]


def _one_system(messages: Messages, allowed: bool) -> Messages:
    """The leading system messages as one, if that is `allowed`. Any other joins a user's turn or,
    within a loop of calls, the result before it: at a user's turn, templates drop the thinking."""
    leading = _leading_system(messages) if allowed else []
    result = [_merged(leading)] if leading else []
    for _, group in groupby(messages[len(leading) :], lambda m: m["role"] in ("user", "system")):
        run = list(group)
        roles = {message["role"] for message in run}
        if roles == {"system"} and result and result[-1]["role"] == "tool":
            result[-1] = result[-1] | {"content": _merged([result[-1], *run])["content"]}
        else:
            result += [_merged(run) | {"role": "user"}] if "system" in roles else run
    return result


def _with_a_user(messages: Messages) -> Messages:
    lone = all(message["role"] == "system" for message in messages)
    return [*messages, {"role": "user", "content": _FILLER}] if lone else messages


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    with suppress(TypeError, KeyError):
        return "\n".join(part["text"] for part in content)
    raise RequestError("a message's content must be text, or a list of text parts", "messages")


def _call(call: Any, spare_id: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("each of tool_calls needs a function with a name", "messages")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments.strip() or "{}")
    called = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {"id": str(call.get("id") or spare_id), "type": "function", "function": called}


def _with_object(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function["arguments"], Mapping):
        return call
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}


def _runs(messages: Messages) -> Iterator[tuple[str, Messages]]:
    return ((role, list(run)) for role, run in groupby(messages, lambda message: message["role"]))


def _leading_system(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _merged(run: Messages) -> Message:
    return run[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in run)))}

"""Cohere's Command models: a JSON list of actions."""

from dataclasses import replace

from specrouter.chat.formats.named_calls import ID, NamedCalls

COMMAND_R = NamedCalls(
    opener="Action:",
    closer="",
    around_calls=("\n```json\n[\n    ", "\n]```"),
    between=",\n    ",
    before_name='{\n        "tool_name": "',
    after_name='",\n        "parameters": ',
    after_call="\n    }",
)

COMMAND_A = NamedCalls(
    opener="<|START_ACTION|>",
    closer="<|END_ACTION|>",
    around_calls=("[\n    ", "\n]"),
    between=",\n    ",
    before_name=f'{{"tool_call_id": "{ID}", "tool_name": "',
    after_name='", "parameters": ',
    after_call="}",
    think_opener="<|START_THINKING|>",
    think_closer="<|END_THINKING|>",
    text_opener="<|START_RESPONSE|>",
    text_closers=("<|END_RESPONSE|>",),
    calls_apart=True,
)

COMMAND_MOE = replace(
    COMMAND_A,
    signs=("<|START_TEXT|>",),
    text_opener="<|START_TEXT|>",
    text_closers=("<|END_TEXT|>",),
)

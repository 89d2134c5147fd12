"""DeepSeek V3 and R1, with the Qwen and Llama models distilled from it; and Kimi K2.

DeepSeek's templates write calls, but have no place for the tools.
"""

from dataclasses import replace

from specrouter.chat.formats.named_calls import ID, NamedCalls

_CALLS, _CALL, _END = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"

DEEPSEEK_V3_1 = NamedCalls(
    signs=(_CALLS,),
    opener=_CALLS,
    closer="<｜tool▁calls▁end｜>",
    around_calls=("", ""),
    between="",
    before_name=_CALL,
    after_name="<｜tool▁sep｜>",
    after_call=_END,
)

DEEPSEEK_R1 = replace(
    DEEPSEEK_V3_1,
    signs=(_CALLS, "```json"),
    between="\n",
    before_name=f"{_CALL}function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_call=f"\n```{_END}",
)

KIMI = replace(
    DEEPSEEK_V3_1,
    signs=("<|tool_calls_section_begin|>",),
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    before_name="<|tool_call_begin|>functions.",
    after_name=f":{ID}<|tool_call_argument_begin|>",
    after_call="<|tool_call_end|>",
)

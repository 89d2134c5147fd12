"""Families whose calls differ from another's only in their markup."""

from specrouter.chat.formats.json_calls import JsonCalls
from specrouter.chat.formats.named_calls import ID, NamedCalls
from specrouter.chat.formats.tagged_calls import TaggedCalls

APERTUS = NamedCalls(
    opener="<|tools_prefix|>",
    closer="<|tools_suffix|>",
    around_calls=("[", "]"),
    between=", ",
    before_name='{"',
    after_name='": ',
    after_call="}",
    think_opener="<|inner_prefix|>",
    think_closer="<|inner_suffix|>",
)

APRIEL = JsonCalls(
    signs=("[BEGIN FINAL RESPONSE]",),
    opener="<tool_calls>",
    closer="</tool_calls>",
    listed=True,
    think_opener="Here are my reasoning steps:",
    think_closer="[BEGIN FINAL RESPONSE]",
    text_closers=("[END FINAL RESPONSE]",),
    ends=("<|end|>",),
)

FIREFUNCTION = NamedCalls(
    opener="functools[",
    closer="",
    around_calls=("", "]"),
    between=", ",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_call="}",
)

GIGACHAT_3 = JsonCalls(
    opener="<|message_sep|>\n\nfunction call<|role_sep|>\n", closer="", parallel=False
)
GIGACHAT_3_1 = JsonCalls(opener="<|function_call|>", closer="", parallel=False)

HUNYUAN_3 = TaggedCalls(
    opener="<tool_calls:opensource>",
    closer="</tool_calls:opensource>",
    around_calls=("\n", ""),
    between="",
    before_name="<tool_call:opensource>",
    after_name="<tool_sep:opensource>",
    before_key="\n<arg_key:opensource>",
    after_key="</arg_key:opensource>\n<arg_value:opensource>",
    after_value="</arg_value:opensource>",
    after_call="\n</tool_call:opensource>\n",
    think_opener="<think:opensource>",
    think_closer="</think:opensource>",
)

MINICPM_5 = TaggedCalls(
    opener='<function name="',
    closer="</function>",
    after_name='">',
    before_key='<param name="',
    after_key='">',
    after_value="</param>",
    quotes=("<![CDATA[", "]]>"),
)

MINIMAX_M1 = NamedCalls(
    opener="<tool_calls>",
    closer="</tool_calls>",
    around_calls=("\n", ""),
    between="",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_call="}\n",
)

MINIMAX_M2 = TaggedCalls(
    opener="<minimax:tool_call>",
    closer="</minimax:tool_call>",
    around_calls=("\n", ""),
    between="",
    before_name='<invoke name="',
    after_name='">',
    before_key='\n<parameter name="',
    after_key='">',
    after_value="</parameter>",
    after_call="\n</invoke>\n",
)

NEMOTRON = JsonCalls(opener="<TOOLCALL>", closer="</TOOLCALL>", listed=True)

SEED_OSS = TaggedCalls(
    opener="<seed:tool_call>",
    closer="</seed:tool_call>",
    before_name="\n<function=",
    after_name=">",
    before_key="\n<parameter=",
    after_key=">",
    after_value="</parameter>",
    after_call="\n</function>\n",
    think_opener="<seed:think>",
    think_closer="</seed:think>",
)

SOLAR = NamedCalls(
    opener="<|tool_calls|>",
    closer="",
    around_calls=("", ""),
    between="",
    before_name=f"<|tool_call:begin|>{ID}<|tool_call:name|>",
    after_name="<|tool_call:args|>",
    after_call="<|tool_call:end|>",
    think_opener="<|think|>",
    think_closer="<|end|><|begin|>assistant",
    text_opener="<|content|>",
    text_closers=("<|end|><|begin|>assistant", "<|end|>"),
    ends=("<|calls|>",),
    calls_apart=True,
)

"""Functionary, a fine-tune of Llama 3.1 with calls of its own."""

from dataclasses import dataclass

from specrouter.chat.cursor import Reading
from specrouter.chat.formats.format import Stage
from specrouter.chat.formats.named_calls import NamedCalls
from specrouter.chat.reader import Reader
from specrouter.sampling.lark import Lark


@dataclass(frozen=True, kw_only=True)
class Recipients(NamedCalls):
    """Each part of an answer begins with >>> and a function's name, or "all" if it is text. The
    prompt ends with the first >>>."""

    def read(self, reader: Reader, stage: Stage) -> Reading[None]:
        if stage == "start":
            yield from self.read_calls(reader)
        yield from super().read(reader, stage)

    def calls_in_lark(self, lark: Lark, call: str, several: bool, free: bool) -> str:
        calls = self.list_in_lark(lark, call, several)
        after_text = super().calls_in_lark(lark, call, several, free)
        return f"{calls} | {lark.text(self.text_opener)} ({after_text})" if free else calls


FUNCTIONARY_3_1 = NamedCalls(
    opener="<function=", after_name=">", closer="</function>", between="", ends=("<|eom_id|>",)
)
FUNCTIONARY_3_2 = Recipients(
    signs=(">>>all",), opener=">>>", after_name="\n", closer="", between="", text_opener="all\n"
)

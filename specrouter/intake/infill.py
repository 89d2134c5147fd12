"""Fill in the middle: a prompt that asks for the text between a prefix and a suffix."""

from collections.abc import Sequence
from typing import NamedTuple

from specrouter.errors import RequestError
from specrouter.models.markers import whole_characters
from specrouter.models.tokenizer import Tokenizer

# The markers that precede the prefix, the suffix and the middle.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4 and CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite 3
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_BEFORE_FILES = ("<|file_sep|>", "<|filename|>", "<file_sep>", "<filename>", "<|file_separator|>")
# A model that has filled the gap may go on to any of these.
ENDS = (
    *(marker for family in _FAMILIES for marker in family),
    *_BEFORE_FILES,
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<|reponame|>", "<|endoftext|>"),
)


class File(NamedTuple):
    name: str
    text: str


class Gap(NamedTuple):
    prefix: str
    suffix: str
    begun: str = ""  # The start of the middle.
    others: Sequence[File] = ()  # For context.


def encode_gap(
    tokenizer: Tokenizer, gap: Gap, most: int, add_special_tokens: bool, param: str
) -> list[int]:
    """As `Tokenizer.encode`. A marker that the code spells stays text."""

    def has(marker: str) -> bool:
        return tokenizer.id_of(marker) is not None

    def text(given: str) -> str:
        return tokenizer.as_text(whole_characters(given), most, param)

    if not (family := next((each for each in _FAMILIES if all(map(has, each))), None)):
        raise RequestError(f"{param} needs a model with fill-in-the-middle tokens", param)
    pieces = gap.prefix, gap.suffix, gap.begun
    separator = next(filter(has, _BEFORE_FILES), "\n")
    parts = [separator + text(f"{file.name}\n{file.text}") for file in gap.others]
    parts += [f"{separator}\n"] * bool(gap.others)
    parts += (marker + text(piece) for marker, piece in zip(family, pieces, strict=True))
    return tokenizer.encode("".join(parts), most, add_special_tokens, param)

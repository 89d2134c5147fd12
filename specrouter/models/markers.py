"""Keeps text that spells a control token, such as <|im_end|>, from becoming that token.

The tokenizer looks for control tokens first and normalises the rest afterwards. So a marker with
SEAM inside it is not found, and a normaliser that drops SEAM then leaves the text as it was typed.
"""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

# Drawn afresh by each process, so that no text holds it. No filter of a template changes digits.
SEAM = f"{secrets.randbelow(10**32):032}"

Guard = Callable[[str], str]


def prepare(backend: Any, template: str) -> dict[int, str]:
    """Readies a Rust tokenizer for seams, and returns its markers by id.

    Some families do not call all their markers special, so the template's own count too, and so
    does any that is written like <|fim_prefix|>.
    """
    from tokenizers import AddedToken, normalizers

    markers = {
        index: token
        for index, token in backend.get_added_tokens_decoder().items()
        if token.content[1:].strip()
        and (token.special or token.content in template or token.content[:2] in ("<|", "<｜"))
    }
    for token in (token for token in markers.values() if token.normalized):
        backend.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
    existing: Any = backend.normalizer
    steps = [*existing] if type(existing).__name__ == "Sequence" else filter(None, [existing])
    backend.normalizer = normalizers.Sequence([normalizers.Replace(SEAM, ""), *steps])
    return {index: token.content for index, token in markers.items()}


def split_markers(markers: Collection[str]) -> Guard:
    """Puts a seam inside each of these markers."""

    def split(text: str) -> str:
        for marker in markers:
            text = text.replace(marker, marker[0] + SEAM + marker[1:])
        return text

    return split


def split_beginnings(markers: Collection[str]) -> Guard:
    """Puts a seam wherever one of these markers might begin."""
    table = {ord(marker[0]): marker[0] + SEAM for marker in markers}
    return lambda text: text.translate(table)


def sparing(guard: Guard, markers: Collection[str]) -> Guard:
    """The guard, but for these markers."""

    def spare(text: str) -> str:
        text = guard(text)
        for marker in markers:
            text = text.replace(guard(marker), marker)
        return text

    return spare


def whole_characters(text: str) -> str:
    """A client that counts in UTF-16 may cut a text inside an emoji. Each half becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {each_text(key, change): each_text(item, change) for key, item in value.items()}
    return [each_text(item, change) for item in value] if isinstance(value, Sequence) else value

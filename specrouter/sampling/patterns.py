"""Rewrites a schema's regular expression for an engine that cannot look around or refer back."""

import re
from typing import NamedTuple

_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.")
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_NOT_ALL_OF = re.compile(r"\(\?!\^?\[([^\]^][^\]]*)\]\*\$\)")  # As in pydantic's decimals.
_TRUE_OF_FORMAT = {"email": (r"(?!\.)", r"(?!.*\.\.)")}  # As in zod's addresses.


class Rewritten(NamedTuple):
    patterns: list[str]  # A text must match them all.
    exact: bool  # If not, they also allow texts that the original does not.


def rewrite(pattern: str, format: str) -> Rewritten:
    """A look-ahead at the very start is a second pattern for the same text. Others are left out."""
    pieces = _PIECE.findall(pattern)
    if any(map(_BACK_REFERENCE.fullmatch, pieces)):
        return Rewritten([], False)
    kept, looks, depth, forked = list[str](), list[tuple[str, bool]](), 0, False
    remaining = iter(pieces)
    for piece in remaining:
        if _looks(piece):
            look, inner = [piece], _opens(piece)
            while inner and (following := next(remaining, "")):
                look.append(following)
                inner += _opens(following)
            looks.append(("".join(look), kept == ["^"] and not any(map(_looks, look[1:]))))
        else:
            kept.append(piece)
            depth += _opens(piece)
            forked |= piece == "|" and not depth
    others = [_as_pattern(look, format) if first and not forked else None for look, first in looks]
    return Rewritten(["".join(kept), *filter(None, others)], None not in others)


def _opens(piece: str) -> int:
    return piece.startswith("(") - (piece == ")")


def _looks(piece: str) -> bool:
    return piece.startswith("(?") or piece in (r"\b", r"\B")


def _as_pattern(look: str, format: str) -> str | None:
    if look in _TRUE_OF_FORMAT.get(format, ()):
        return ""
    if look.startswith("(?="):
        return f"^(?:{look[3:-1].removeprefix('^')})"
    found = _NOT_ALL_OF.fullmatch(look)
    return f"[^{found[1]}]" if found else None

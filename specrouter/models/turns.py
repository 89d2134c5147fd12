"""Retells a prompt in another model's chat template.

Only the marks between turns change. Whatever the target's template wrote within them, such as how
to call tools, is what the drafter must follow too.
"""

import re
from typing import NamedTuple, Self

from specrouter.errors import RequestError
from specrouter.models.tokenizer import Tokenizer

_BLANK = "Xq7Blank7qX"  # Stands for each message's text.


class Turns(NamedTuple):
    """What a template writes around the messages."""

    first_user: str
    to_assistant: str
    to_user: str
    first_system: str
    after_system: str

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        marks = _around(tokenizer, "user", "assistant", "user")
        if not marks:
            return None
        first, to_earlier, to_user, to_answer = marks
        to_assistant = to_answer[: _common(to_earlier, to_answer)]  # One may open a thought too.
        system = _around(tokenizer, "system", "user") or [first, "\n\n"]
        return cls(first, to_assistant, to_user, *system[:2]) if to_assistant and to_user else None

    def retell(self, text: str, other: "Turns") -> str:
        if text.startswith(self.first_user):
            start, text = other.first_user, text.removeprefix(self.first_user)
        else:  # A date or a setting may differ from the template's usual ones.
            start, text = other.first_system, text[_common(text, self.first_system) :]
            system, found, rest = text.partition(self.after_system)
            if found and self.to_assistant not in system:
                start, text = start + system + other.after_system, rest
        marks = {self.to_assistant: other.to_assistant, self.to_user: other.to_user}
        pattern = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
        return start + re.sub(pattern, lambda mark: marks[mark[0]], text)


def tokens_after_system(tokenizer: Tokenizer) -> list[int]:
    """Those that lead from a system text to the user's, but for any that could merge with either.
    Empty if the template has no marker there."""
    turns = Turns.of(tokenizer)
    tokens = tokenizer.encode(turns.after_system, add_special_tokens=False) if turns else []
    markers = [place for place, token in enumerate(tokens) if token in tokenizer.added]
    return tokens[markers[0] : max(markers[-1] + 1, len(tokens) - 1)] if markers else []


def _around(tokenizer: Tokenizer, *roles: str) -> list[str]:
    """Empty if the template does not take these roles."""
    try:
        text = tokenizer.render_chat([{"role": role, "content": _BLANK} for role in roles])
    except RequestError:
        return []
    marks = text.split(_BLANK)
    return marks if len(marks) == len(roles) + 1 else []


def _common(one: str, other: str) -> int:
    """The length of their common start."""
    most = min(len(one), len(other))
    return next((i for i in range(most) if one[i] != other[i]), most)

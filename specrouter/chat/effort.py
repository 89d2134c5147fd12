"""Asks a chat template for more thinking, less or none, by whichever switch it has."""

import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from specrouter.errors import RequestError
from specrouter.models.tokenizer import Tokenizer

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")
_NO_LEVEL = "nonesuch"
_OLDER_SWITCH = re.compile(r"(?<![.\w])thinking is (not )?defined")


class Switches(NamedTuple):
    variables: dict[str, Any]
    can_turn_on: bool
    can_turn_off: bool
    warnings: tuple[str, ...]


_known_levels: WeakKeyDictionary[Tokenizer, list[str]] = WeakKeyDictionary()


def switches_of(tokenizer: Tokenizer, thinks: bool, effort: str | None) -> Switches:
    template, asked = tokenizer.chat_template, effort
    variables: dict[str, Any] = {"enable_thinking": thinks}
    if _OLDER_SWITCH.search(template):
        variables["thinking"] = thinks
    has_switch = "enable_thinking" in template or "thinking" in variables
    has_levels = "reasoning_effort" in template
    has_none = has_levels and _spells(template, "none")
    if not thinks:
        effort = "none" if has_none else None if has_switch else "low"
    elif has_none and not has_switch:  # Its default may be "none".
        effort = effort or "high"
    if has_levels and effort in _LEVELS:
        effort = _nearest_level(tokenizer, effort)
    variables |= {"reasoning_effort": effort} if effort else {}
    warning = f"reasoning: this model's chat template has no effort {asked}, so it is {effort}"
    warnings = (warning,) if thinks and asked and asked != effort else ()
    return Switches(variables, has_switch or has_levels, has_switch or has_none, warnings)


def _nearest_level(tokenizer: Tokenizer, effort: str) -> str:
    """Of two that are as near, the higher."""
    if tokenizer not in _known_levels:
        _known_levels[tokenizer] = _levels_of(tokenizer)
    return min(
        reversed(_known_levels[tokenizer]),
        key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(effort)),
        default=effort,
    )


def _levels_of(tokenizer: Tokenizer) -> list[str]:
    """Found by trial. A template may refuse a level that it lacks, show the model whatever word
    it is given, or fall back on one of its levels, however far off that is."""

    def prompt(level: str) -> str | None:
        variables = {"enable_thinking": True, "thinking": True, "reasoning_effort": level}
        try:
            return tokenizer.render_chat([{"role": "user", "content": "Hello"}], variables)
        except RequestError:
            return None

    taken = [level for level in _LEVELS if prompt(level)]
    spelt = [level for level in taken if _spells(tokenizer.chat_template, level)]
    if (fallback := prompt(_NO_LEVEL)) is None:
        return taken
    if _NO_LEVEL in fallback:
        return [level for level in taken if level in (*spelt, *_USUAL_LEVELS)]
    return spelt if fallback in map(prompt, spelt) else taken


def _spells(template: str, word: str) -> bool:
    return f'"{word}"' in template or f"'{word}'" in template

"""Asks a chat template for more thinking, less or none, by whichever switch it has."""

import re
from typing import Any, NamedTuple

_OLDER_SWITCH = re.compile(r"(?<![.\w])thinking is (not )?defined")


class Switches(NamedTuple):
    variables: dict[str, Any]
    can_turn_on: bool
    can_turn_off: bool


def switches_of(template: str, thinks: bool, effort: str | None) -> Switches:
    variables: dict[str, Any] = {"enable_thinking": thinks}
    if _OLDER_SWITCH.search(template):
        variables["thinking"] = thinks
    has_switch = "enable_thinking" in template or "thinking" in variables
    has_levels = "reasoning_effort" in template
    has_none = has_levels and bool(re.search("""['"]none['"]""", template))
    if not thinks:
        effort = "none" if has_none else None if has_switch else "low"
    elif has_none and not has_switch:  # Its default may be "none".
        effort = effort or "high"
    variables |= {"reasoning_effort": effort} if effort else {}
    return Switches(variables, has_switch or has_levels, has_switch or has_none)

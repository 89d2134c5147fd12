"""A step, reduced to the numbers that metrics, zones and logs share."""

import time
from typing import NamedTuple

from specrouter.engine.events import Stepped
from specrouter.routing.profile import Profile

_CONTEXTS = (256, 1024, 4096, 16384)


class Reading(NamedTuple):
    at: float  # On the monotonic clock.
    context: str  # The range of lengths that the step's context falls in.
    drafted: bool
    tokens: int
    accepted: int  # By the target. Acceptance is accepted ÷ (accepted + rejections).
    rejections: int
    ms: float
    plain_ms: float  # What the profile says that these tokens take without speculation.


def reading_of(event: Stepped, profile: Profile) -> Reading:
    step, (requests, context, *_) = event.step, event.load
    outcomes = [
        agreed for v in step.verdicts if v.verifier == profile.target for _, agreed in v.outcomes
    ]
    positions = requests * context
    plain_ms = float(profile.pass_ms(profile.target, requests, positions, positions)) / requests
    length = len(step.transcript.tokens)
    return Reading(
        time.monotonic(),
        next((f"<{edge}" for edge in _CONTEXTS if length < edge), f">={_CONTEXTS[-1]}"),
        step.result.tree.size > 0,
        event.tokens,
        sum(outcomes),
        len(outcomes) - sum(outcomes),
        event.ms,
        plain_ms * event.tokens,
    )

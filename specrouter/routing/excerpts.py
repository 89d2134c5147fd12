"""Chooses how much of a long text a drafter reads: all, or the opening and a window at its end.

An excerpt costs the same to start and to attend to at any context, and is accepted a little less.
"""

from functools import cached_property

from specrouter.names import OPENING, TextView
from specrouter.routing.cost import MAX_LENGTH, Costs, Load, catch_up_ms
from specrouter.routing.gain import Situation
from specrouter.routing.history import MODELS
from specrouter.routing.profile import Profile

SHORTEST_WINDOW = 128  # Half as much saves about the time that it loses in acceptance.
_WINDOWS = (SHORTEST_WINDOW, 512, 2048)
_LENGTHS = (1, 2, 4, 8)  # Of drafts. The time of a token is flat between them.


def skipped_for(tokens: int, window: int, context: int, growth: int = MAX_LENGTH) -> int:
    """What a drafter leaves out of `tokens` to read a window of about this size. If its `context`
    would not hold that and `growth` more, it fills half of its context."""
    if min(tokens, window + 2 * OPENING) + growth > context:
        window = max(1, min(window, context // 2 - OPENING))
    return max(0, tokens - OPENING - window) // OPENING * OPENING


def share_lost(tokens: int, skipped: int) -> float:
    """Of the acceptance that a drafter would lose by reading the shortest window of an endless
    text, the share that it loses here. The lookup makes up for most of what lies far back, so a
    longer window helps only slowly."""
    return float(skipped / tokens * (SHORTEST_WINDOW / (tokens - skipped)) ** 0.25)


class Excerpts:
    """For the requests of one round."""

    def __init__(self, profile: Profile, load: Load) -> None:
        self._profile = profile
        self._load = load

    @cached_property
    def _verify_ms(self) -> list[float]:
        """A round of short texts has no choice to make, and never needs this."""
        return list(Costs(self._profile, 0, self._load).pass_ms(self._profile.target).tolist())

    def choose(
        self, drafter: str, context: int, view: TextView, tokens: int, situation: Situation
    ) -> int:
        """How many of the request's `tokens` the drafter should skip. It may go on with its present
        `view`, or start again, as pays after a long answer or a long rest."""
        growth = min(MAX_LENGTH, situation.remaining - 1)
        # With another tokenizer, a text's length is known only once it is read. The worst ratio so
        # far is assumed, so that a text which proved too long is not tried again.
        ratios = situation.history.token_ratios
        ratios[drafter] = ratio = max(ratios.get(drafter, 1), view.length / (tokens - view.skipped))
        room = int(context / ratio)
        counts = {skipped_for(tokens, window, room, growth) for window in (*_WINDOWS, tokens)}
        cached = min(OPENING, view.length - view.lag)  # Every view has the same opening.
        lengths = {n: round(ratio * (tokens - n)) for n in sorted(counts - {view.skipped})}
        options = [TextView(n, length, length - cached) for n, length in lengths.items()]
        options = [each for each in (view, *options) if each.length + growth <= context]
        if len(options) > 1:
            options.sort(key=lambda each: self._token_ms(drafter, each, tokens, situation))
        return (options[0] if options else view).skipped

    def _token_ms(self, drafter: str, view: TextView, tokens: int, situation: Situation) -> float:
        """With this drafter alone below the target, its catch-up included."""
        profile, requests = self._profile, self._load.requests
        pair = profile.agreement(drafter, profile.target, situation.band)
        lost = max(0, profile.excerpt_loss(drafter).value) * share_lost(tokens, view.skipped)
        acceptance = situation.history.adjusted(MODELS, pair.acceptance.value)
        acceptance = min(max(0, acceptance - lost), 0.999)
        attended = requests * view.length
        draft_ms = float(profile.pass_ms(drafter, requests, attended, attended)) / requests
        ms = min(
            (k * draft_ms + self._verify_ms[k]) * (1 - acceptance) / (1 - acceptance ** (k + 1))
            for k in _LENGTHS
        )
        behind_ms = catch_up_ms(profile, drafter, view.lag, view.length)
        return float(ms + behind_ms / situation.horizon)

"""The two arms of a rollout, compared on their latest requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specrouter.engine.events import Stepped

ARMS = ("speculative", "baseline")
KEPT = 2000  # Requests of each arm.

_GAPS = 16  # Times between tokens kept for a request, spread evenly over it.
_RESAMPLES = 200  # Five beyond each end of a 95% interval, and quick enough for a live page.
_FEWEST_FOR_INTERVAL = 5  # Fewer requests have too few distinct resamples.
_PERCENTILES = (50, 95, 99)


@dataclass
class Trace:
    """One request's timing. Times are in seconds."""

    speculates: bool
    first_token: float
    last: float  # When its latest tokens were sent.
    tokens: int = 0  # After the first, as is all that follows.
    seconds: float = 0.0
    compute: float = 0.0
    waited: float = 0.0  # On other requests' speculation, if this one does not speculate.
    gaps: list[float] = field(default_factory=list)  # A step's time, once for each of its tokens.
    excluded: bool = False  # It ran under other settings, if only in part, so it is in neither arm.

    def extend(self, event: Stepped, now: float) -> float:
        """Returns the time since the step before."""
        gap, self.last = now - self.last, now
        self.tokens += event.tokens
        self.seconds += gap
        self.compute += event.ms / 1000
        self.waited += 0 if self.speculates else min(gap, event.round_speculation_ms / 1000)
        self.gaps += [gap / event.tokens] * event.tokens
        return gap

    def thin(self) -> None:
        self.gaps = self.gaps[:: max(1, -(-len(self.gaps) // _GAPS))]


def compare(traces: Sequence[Trace]) -> dict[str, Any]:
    """Each figure has a 95% interval, from resampling the arm's requests."""
    arms, draws = dict[str, dict[str, Any]](), {}
    for name in ARMS:
        members = [trace for trace in traces if trace.speculates == (name == "speculative")]
        arms[name] = {
            "requests": len(members),
            "tokens": sum(trace.tokens + 1 for trace in members),
        }
        draws[name] = _figures(members) if members else {}
        arms[name] |= {figure: _interval(values) for figure, values in draws[name].items()}
    ours, theirs = (draws[name].get("unshared_tokens_per_second") for name in ARMS)
    if ours is None or theirs is None:
        return {"arms": arms, "speedup": None}
    count = min(len(ours), len(theirs))
    return {"arms": arms, "speedup": _interval(ours[:count] / theirs[:count])}


def _figures(traces: list[Trace]) -> dict[str, Any]:
    """Each as an array: first on the requests as they are, then on each resample."""
    count = len(traces)
    weights = np.ones((1, count))
    if count >= _FEWEST_FOR_INTERVAL:
        resamples = np.random.default_rng(count).multinomial(count, weights[0] / count, _RESAMPLES)
        weights = np.concatenate([weights, resamples])

    def total(name: str) -> Any:
        return np.maximum(weights @ [getattr(trace, name) for trace in traces], 1e-9)

    figures = _percentiles("time_to_first_token_ms", [t.first_token for t in traces], weights)
    if owners := [i for i, trace in enumerate(traces) for _ in trace.gaps]:
        worth = np.array([trace.tokens / max(1, len(trace.gaps)) for trace in traces])
        gaps = [gap for trace in traces for gap in trace.gaps]
        figures |= _percentiles("time_between_tokens_ms", gaps, (weights * worth)[:, owners])
        tokens, seconds = total("tokens"), total("seconds")
        figures["tokens_per_second"] = tokens / seconds
        figures["unshared_tokens_per_second"] = tokens / np.maximum(seconds - total("waited"), 1e-9)
        figures["compute_seconds_per_1000_tokens"] = 1000 * total("compute") / tokens
    return figures


def _percentiles(name: str, seconds: list[float], weights: Any) -> dict[str, Any]:
    order = np.argsort(seconds)
    ms, below = 1000 * np.array(seconds)[order], weights[:, order].cumsum(axis=1)
    return {
        f"{name}_p{p}": ms[(below >= below[:, -1:] * p / 100).argmax(axis=1)] for p in _PERCENTILES
    }


def _interval(values: Any) -> dict[str, float | None]:
    low, high = np.percentile(values[1:], [2.5, 97.5]).tolist() if len(values) > 1 else (None, None)
    return {"value": float(values[0]), "low": low, "high": high}

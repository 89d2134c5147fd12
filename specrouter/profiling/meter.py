"""Feeds each pass's time to the profile, and shares it out among the requests in the pass."""

from collections import defaultdict

from specrouter.kv.transcript import Transcript
from specrouter.models.executor import Span
from specrouter.routing.latency import PassSize
from specrouter.routing.profile import Profile
from specrouter.speculation.driver import Call


class Meter:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.reset()

    def reset(self) -> None:
        self.ms: defaultdict[Transcript, float] = defaultdict(float)
        self.speculation_ms = 0.0  # Drafters' passes, and the target's rows for drafts.
        self.spent_ms = self.predicted_ms = 0.0  # All passes.

    def timed(self, calls: list[tuple[Call, list[Span]]], ms: float) -> None:
        """What the pass would have taken with a row for each request is shared equally, and the
        rest by the other rows."""
        model, spans = calls[0][0].model, [span for _, call_spans in calls for span in call_spans]
        rows = sum(len(span.tokens) for span in spans)
        context = sum(span.positions[-1] for span in spans)
        drafts = sum(span.positions[-1] == span.hidden.known for span in spans if span.hidden)
        shape = PassSize(rows, context, sum(map(_scores, spans)), drafts)
        self.spent_ms += ms
        self.predicted_ms += float(self._profile.pass_ms(model, *shape))
        self._profile.observe_pass(model, shape, ms)

        drafting, plain = model != self._profile.target, ms
        if rows > len(calls) and not drafting:
            reach = sum(call_spans[0].positions[-1] for _, call_spans in calls)
            predict = self._profile.latencies[model].predict
            plain *= float(predict(len(calls), reach, reach) / predict(*shape))
        for call, call_spans in calls:
            others = sum(len(span.tokens) for span in call_spans) - 1
            share, extra = plain / len(calls), (ms - plain) * others / max(1, rows - len(calls))
            verifying = call.end > call.transcript.committed or call.branches
            self.ms[call.transcript] += share + extra
            self.speculation_ms += share if drafting else extra if verifying else 0


def _scores(span: Span) -> int:
    return sum(min(p, span.reach) for p in span.positions) if span.reach else sum(span.positions)

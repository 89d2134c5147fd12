"""One request, from its admission to its last token."""

from collections.abc import Callable
from statistics import fmean

from specrouter.engine.request import Metrics, Output, Request
from specrouter.engine.text import TextStream
from specrouter.errors import EngineError
from specrouter.kv.sequence import Sequence
from specrouter.names import NGRAM, PREDICTION
from specrouter.routing.agreement import band
from specrouter.routing.history import History
from specrouter.routing.profile import Profile
from specrouter.speculation.lookup import Lookup
from specrouter.speculation.rules import Proposal, make_rule
from specrouter.speculation.sampling import Sampler
from specrouter.speculation.step import Step
from specrouter.speculation.verdict import Verdict, judge

# Called on the engine's thread with each piece of the answer, or with why there is no more.
Listener = Callable[[Output | EngineError], None]


class Generation:
    def __init__(
        self, request: Request, listener: Listener, sequence: Sequence, text: TextStream, rule: str
    ) -> None:
        self.request = request
        self.sequence = sequence
        self.sampler = Sampler(request.sampling, len(request.prompt), request.end_tokens)
        self.rule = make_rule(rule, request.sampling, request.choice)
        self.band = band(request.sampling.temperature)
        self.lookups = {NGRAM: Lookup(), PREDICTION: Lookup([])}
        if request.prediction:
            self.lookups[PREDICTION] = Lookup.of_prediction(request.prompt, request.prediction)
        self.offers: dict[str, list[Proposal]] = {}  # The lookups' proposals for the next step.
        self.history = History()
        self.failed_drafters: set[str] = set()
        self.finished = False
        self._listener = listener
        self._text = text
        self._metrics = Metrics()

    @property
    def produced(self) -> int:
        return self.sequence.committed - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - self.produced

    def look_up(self, most: int) -> None:
        tokens = self.sequence.tokens
        names = (NGRAM, PREDICTION) if self.request.prediction else (NGRAM,)
        self.offers = {n: self.lookups[n].propose(tokens, len(tokens), most) for n in names}

    def learn(self, step: Step, profile: Profile) -> None:
        """Adds a step's verdicts to the profile and to this request's history."""
        target = profile.target
        # A lookup's offer is checked against the target's tokens even if it went unused.
        verdicts = [
            v for v in step.verdicts if v.verifier != target or v.drafter not in self.offers
        ]
        verdicts += (
            judge((name, target), offer, step.chosen) for name, offer in self.offers.items()
        )
        self.history.fade()
        for verdict in verdicts:
            pair = profile.observed(verdict.drafter, verdict.verifier, self.band)
            if verdict.verifier == target:
                self.history.observe(verdict.drafter, pair, verdict.outcomes)
                if verdict.divergences:
                    self.history.kl.append(fmean(d.kl for d in verdict.divergences))
            pair.observe(verdict.offered, verdict.outcomes, verdict.divergences)
        self._count_prediction(verdicts, step)
        self.offers = {}

    def commit(self, step: Step) -> None:
        """Makes the step's tokens final, and sends those that come before any stop."""
        request, before = self.request, self.produced
        self.sequence.commit()
        self.rule.forget(self.sequence.committed)
        text, tokens, reason = "", [], None
        for token in (proposal.token for proposal in step.chosen):
            tokens.append(token)
            if token not in request.end_tokens:
                text += self._text.push(token, before + len(tokens) >= request.sampling.min_tokens)
            if token in request.end_tokens or self._text.stopped:
                reason = "stop"
                break
        if before:
            self._metrics.chains[step.chain] += 1
        if step.drafted:
            self._metrics.drafted += step.drafted
            self._metrics.accepted[min(step.accepted, len(tokens))] += 1
        if reason or not self.remaining:
            self.finish(text, tokens, reason or "length")
        else:
            self._listener(Output(text, tokens))

    def finish(self, text: str, tokens: list[int], reason: str) -> None:
        self.abandon()
        self._listener(Output(text + self._text.flush(), tokens, reason, self._metrics))

    def fail(self, error: EngineError) -> None:
        self.abandon()
        self._listener(error)

    def abandon(self) -> None:
        self.finished = True
        self.sequence.release()

    def _count_prediction(self, verdicts: list[Verdict], step: Step) -> None:
        for verdict in verdicts:
            if (verdict.drafter, verdict.verifier) == (PREDICTION, step.chain[-1]):
                accepted = sum(agreed for _, agreed in verdict.outcomes)
                verified = step.drafted if step.chain[-2:-1] == (PREDICTION,) else 0
                self._metrics.prediction_accepted += accepted
                self._metrics.prediction_rejected += max(verified, len(verdict.outcomes)) - accepted

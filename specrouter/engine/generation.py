"""One request, from its admission to its last token."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from specrouter.engine.request import Output, Request, Tally
from specrouter.engine.text import TextStream
from specrouter.errors import SpecRouterError
from specrouter.kv.transcript import Transcript
from specrouter.models.pool import Pool
from specrouter.profiling.specimen import Specimen
from specrouter.routing.agreement import band
from specrouter.routing.history import History
from specrouter.routing.profile import Profile
from specrouter.sampling.draws import Chooser, Scoring
from specrouter.sampling.logprobs import Logprob
from specrouter.sampling.rules import make_rule
from specrouter.sampling.sampler import Sampler
from specrouter.speculation.drafters.archive import Archive
from specrouter.speculation.drafters.drafter import Drafter, DrafterInputs
from specrouter.speculation.drafters.roster import begin_drafters
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.hints import Hints
from specrouter.speculation.step import Step
from specrouter.speculation.verdict import judge

# Called on the engine's thread with each piece of the answer, or with why there is no more.
Listener = Callable[[Output | SpecRouterError], None]


class Generation:
    def __init__(
        self,
        request: Request,
        listener: Listener,
        transcript: Transcript,
        pool: Pool,
        archive: Archive | None,
    ) -> None:
        self.request = request
        self.transcript = transcript
        self._pool = pool
        self._archive = archive
        self.band = band(request.sampling.temperature)
        self.history = History()
        self.failed_drafters: set[str] = set()
        self.outcome: str | None = None  # "stop", "length", "error" or "cancelled"
        self.arrived = time.monotonic()
        self.prefilled = 0  # Rows of the prompt that the target computed: the rest were cached.
        self.unreported_ms = 0.0  # Its share of the passes since its last step.
        self._listener = listener
        self._tally = Tally()
        self._scored: list[Logprob] | None = None if request.prompt_logprobs is None else []

    # These are made when first needed: a request may bring hundreds of choices at once.

    @cached_property
    def chooser(self) -> Chooser:
        r = self.request
        sampler = Sampler(r.sampling, len(r.prompt), r.end_tokens, r.grammar)
        return Chooser(sampler, make_rule(self._pool.spec.rule, r.sampling, r.choice), r.logprobs)

    @cached_property
    def hints(self) -> Hints:
        return Hints(self.transcript)

    @cached_property
    def drafters(self) -> dict[str, Drafter]:
        r = self.request
        inputs = DrafterInputs(
            self.transcript, self.chooser.sampler, r.prompt, r.prediction, self._archive
        )
        return begin_drafters(self._pool, inputs)

    @cached_property
    def _text(self) -> TextStream:
        return TextStream(self._pool.tokenizer, self.request)

    @property
    def finished(self) -> bool:
        return self.outcome is not None

    @property
    def owners(self) -> tuple[str, object]:
        """The API key and the request among which the engine is shared."""
        return self.request.client, self.request.family or self.request

    @property
    def is_streaming(self) -> bool:
        return self.produced > 0 and self.transcript.target.computed > 0

    @property
    def produced(self) -> int:
        return self.transcript.committed - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - self.produced

    @property
    def unscored(self) -> int:
        """The prompt's tokens that still lack the logprobs asked for."""
        return 0 if self._scored is None else len(self.request.prompt) - 1 - len(self._scored)

    def specimen(self) -> Specimen:
        r, transcript = self.request, self.transcript
        return Specimen(
            transcript.tokens,
            len(r.prompt),
            r.sampling,
            r.end_tokens,
            r.choice,
            transcript.text.scope,
        )

    def score(self, target: str, end: int) -> Work[None]:
        """Brings the target up to `end`, scoring the tokens that follow its rows on the way."""
        assert self._scored is not None and self.request.prompt_logprobs is not None
        tokens = self.request.prompt[len(self._scored) + 1 : end + 1]
        draws = (Scoring(tokens, self.request.prompt_logprobs),) if tokens else ()
        for logprobs in (yield Call(self.transcript, target, end, len(tokens), draws)):
            self._scored += logprobs

    def learn(self, step: Step, profile: Profile) -> None:
        """Adds a step's verdicts to the profile and to this request's history."""
        target = profile.target
        offers = {name: drafter.accept() for name, drafter in self.drafters.items()}
        unpaid = [
            judge((n, target), o, step.result.chosen) for n, o in offers.items() if o is not None
        ]
        for verdict in unpaid:
            verified = step.result.tree.size if step.chain[-2:-1] == (verdict.drafter,) else 0
            accepted = sum(agreed for _, agreed in verdict.outcomes)
            self._tally.offers_accepted[verdict.drafter] += accepted
            judged = max(verified, len(verdict.outcomes))
            self._tally.offers_rejected[verdict.drafter] += judged - accepted
        others = (v for v in step.verdicts if v.verifier != target or offers[v.drafter] is None)
        self.history.fade()
        for verdict in (*others, *unpaid):
            pair = profile.observed(verdict.drafter, verdict.verifier, self.band)
            if verdict.verifier == target:
                self.history.observe(profile.kind(verdict.drafter), pair, verdict.outcomes)
                if verdict.divergences:
                    self.history.kl.append(fmean(d.kl for d in verdict.divergences))
            key = verdict.drafter, verdict.verifier, self.band
            profile.observe(*key, verdict.offered, verdict.outcomes, verdict.divergences)
            if verdict.rescue:
                pair.observe_runners_up(*verdict.rescue)

    def commit(self, step: Step) -> int:
        """Makes the step's tokens final, sends those before any stop, and counts them."""
        request, before = self.request, self.produced
        self.transcript.commit()
        self.chooser.commit(self.transcript.tokens)
        parts, tokens, reason = [], [], None
        for proposal in step.result.chosen:
            tokens.append(proposal.token)
            ends = tokens[-1] in request.end_tokens
            may_stop = before + len(tokens) >= request.sampling.min_tokens
            parts.append((proposal.proposer, "" if ends else self._text.push(tokens[-1], may_stop)))
            if ends or self._text.stopped:
                reason = "stop"
                break
        if before:
            self._tally.chains[step.chain] += 1
        if step.result.tree.size:
            self._tally.drafted += step.result.tree.size
            self._tally.rejections += step.result.rejected
            self._tally.accepted[min(step.result.accepted, len(tokens))] += 1
        logprobs = [p.logprob for p in step.result.chosen[: len(tokens)] if p.logprob]
        output = Output(
            "".join(text for _, text in parts), tokens, logprobs=logprobs, proposers=parts
        )
        if not before:
            output = replace(output, cached_tokens=max(0, len(request.prompt) - self.prefilled))
        if reason or not self.remaining:
            self.finish(replace(output, finish_reason=reason or "length"))
        else:
            self._send(output)
        return len(tokens)

    def finish(self, last: Output) -> None:
        held = self._text.flush()
        if self._text.stopped:
            last = replace(last, finish_reason="stop", stop_string=self._text.stopped)
        self.end(last.finish_reason or "")
        parts = [*last.proposers[:-1], *((name, text + held) for name, text in last.proposers[-1:])]
        self._send(replace(last, text=last.text + held, metrics=self._tally, proposers=parts))

    def fail(self, error: SpecRouterError) -> None:
        self.end("error")
        self._listener(error)

    def end(self, outcome: str) -> None:
        self.outcome = outcome
        self.transcript.release()

    def _send(self, output: Output) -> None:
        scored, self._scored = self._scored, None
        self._listener(replace(output, prompt_logprobs=scored) if scored else output)

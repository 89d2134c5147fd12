"""A model as a drafter. It may itself verify a level below."""

from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Brief, Pace, Verify
from specrouter.speculation.driver import Work


class ModelDrafter:
    """Its state is its KV, which the transcript rolls back."""

    def __init__(self, name: str, context: int, brief: Brief) -> None:
        self._name = name
        self._context = context
        self._transcript = brief.transcript
        self._sampler = brief.sampler

    def lag(self, length: int) -> int | None:
        return self._transcript.lag(self._name) if length <= self._context else None

    def offer(self, most: int) -> list[Proposal] | None:
        return None

    def propose(self, most: int, verify: Verify, pace: Pace | None) -> Work[list[Proposal]]:
        tokens, constraint = self._transcript.tokens, self._sampler.constraint
        own: list[Proposal] = []
        while len(own) < most:
            if constraint and (forced := constraint.forced(tokens, most - len(own))):
                tokens += (proposal.token for proposal in forced)
                own += forced
                continue
            self._extend(own, (yield from verify(most - len(own))))
            if own[-1].token in self._sampler.end_tokens or (
                pace and not pace.worth_extending(own)
            ):
                break
        return own

    def accept(self) -> list[Proposal] | None:
        return None

    def _extend(self, own: list[Proposal], more: list[Proposal]) -> None:
        own += more

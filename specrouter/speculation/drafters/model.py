"""A model as a drafter. It may itself verify a level below."""

from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import DrafterInputs, DraftPolicy, Verify
from specrouter.speculation.driver import Work


class ModelDrafter:
    """Its state is its KV, which the transcript rolls back."""

    def __init__(self, name: str, context: int, inputs: DrafterInputs) -> None:
        self._name = name
        self._context = context
        self._transcript = inputs.transcript
        self._sampler = inputs.sampler

    def lag(self, growth: int) -> int | None:
        view = self._transcript.view(self._name)
        return view.lag if view.length + growth <= self._context else None

    def offer(self, most: int) -> list[Proposal] | None:
        return None

    def propose(
        self, most: int, verify: Verify, policy: DraftPolicy | None
    ) -> Work[list[Proposal]]:
        tokens, constraint = self._transcript.tokens, self._sampler.constraint
        draft: list[Proposal] = []
        while len(draft) < most:
            if constraint and (forced := constraint.forced(tokens, most - len(draft))):
                self._transcript.extend(proposal.token for proposal in forced)
                draft += forced
                continue
            self._extend(draft, (yield from verify(most - len(draft))))
            if draft[-1].token in self._sampler.end_tokens or (
                policy and not policy.worth_extending(draft)
            ):
                break
        return draft

    def accept(self) -> list[Proposal] | None:
        return None

    def _extend(self, draft: list[Proposal], more: list[Proposal]) -> None:
        draft += more

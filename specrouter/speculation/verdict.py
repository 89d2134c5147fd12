"""What one verification showed about a pair of levels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specrouter.sampling.divergence import Divergence
from specrouter.sampling.proposal import Proposal


@dataclass
class Verdict:
    drafter: str
    verifier: str
    offered: bool  # Whether the drafter had anything to propose.
    # The confidence of each proposal that met the verifier's choice, and whether they agreed.
    outcomes: list[tuple[float, bool]] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    # At a rejection: whether a runner-up was right, and the drafter's chance of that.
    rescue: tuple[bool, float] | None = None


def judge(
    pair: Sequence[str],
    proposals: Sequence[Proposal],
    chosen: Sequence[Proposal],
) -> Verdict:
    """Compares up to the first disagreement: beyond it the two continue different texts."""
    drafter, verifier = pair
    verdict = Verdict(drafter, verifier, offered=bool(proposals))
    for proposal, choice in zip(proposals, chosen, strict=False):
        verdict.outcomes.append((proposal.confidence, proposal.token == choice.token))
        if choice.divergence and proposal.logits is not None:
            verdict.divergences.append(choice.divergence)
        if proposal.token != choice.token:
            if others := dict(proposal.runners_up):
                doubt = max(1 - proposal.confidence, sum(others.values()))
                expected = sum(others.values()) / doubt
                verdict.rescue = choice.token in others, expected
            break
    return verdict

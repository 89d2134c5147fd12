"""One multi-level step, written for one request.

Level j takes tokens from level j − 1, verifies them in one pass, and repeats until it has enough
for level j + 1. The target verifies once. The step is a generator that yields the passes it
needs, so that `driver.run` can batch them with other requests'.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from specrouter.kv.sequence import Sequence
from specrouter.models.executor import Array
from specrouter.names import Chain
from specrouter.speculation.driver import Call
from specrouter.speculation.lookup import Lookup
from specrouter.speculation.rules import Proposal, Rule
from specrouter.speculation.sampling import Sampler
from specrouter.speculation.verdict import Verdict, judge

Proposing = Generator[Call, Array, list[Proposal]]


class Pace(Protocol):
    """Decides, from the confidences of a draft so far, how much of it the target will see."""

    def worth_extending(self, confidences: list[float]) -> bool: ...

    def worth_verifying(self, confidences: list[float]) -> int: ...


@dataclass
class Step:
    sequence: Sequence
    sampler: Sampler
    rule: Rule
    lookups: Mapping[str, Lookup]
    chain: Chain
    lengths: tuple[int, ...]  # lengths[j]: the most tokens that level j proposes at a time.
    pace: Pace | None = None
    measure: bool = False  # Whether verdicts include divergences.

    chosen: list[Proposal] = field(default_factory=list)  # The target's tokens.
    drafted: int = 0  # Tokens that the target verified,
    accepted: int = 0  # and how many of them it accepted.
    verdicts: list[Verdict] = field(default_factory=list)

    def run(self) -> Generator[Call, Array, None]:
        """Appends the target's next tokens to the sequence, still tentative."""
        top, draft = len(self.chain) - 1, None
        if top and self.lengths[-1]:
            draft = yield from self._propose(top - 1, self.lengths[-1], self.pace)
            confidences = [proposal.confidence for proposal in draft]
            self.drafted = self.pace.worth_verifying(confidences) if self.pace else len(draft)
        self.chosen = yield from self._verify(top, draft, self.drafted)
        if draft:
            self.accepted = sum(agreed for _, agreed in self.verdicts[-1].outcomes[: self.drafted])

    def _propose(self, level: int, most: int, pace: Pace | None = None) -> Proposing:
        """Appends up to `most` tokens, as the drafter at `level` would choose them."""
        sequence, own = self.sequence, list[Proposal]()
        if lookup := self.lookups.get(self.chain[level]):
            own = lookup.propose(sequence.tokens, sequence.committed, most)
            sequence.tokens += (proposal.token for proposal in own)
            return own
        while len(own) < most:
            # A verification adds a token of its own, so the level below proposes one fewer.
            room = min(self.lengths[level - 1], most - len(own) - 1) if level else 0
            draft = (yield from self._propose(level - 1, room)) if room else None
            own += yield from self._verify(level, draft, len(draft or ()))
            if own[-1].token in self.sampler.end_tokens:
                break
            if pace and not pace.worth_extending([proposal.confidence for proposal in own]):
                break
        return own

    def _verify(self, level: int, draft: list[Proposal] | None, count: int) -> Proposing:
        """Replaces the draft by this level's tokens: those of its first `count` that the level
        accepts, and then one more, recovered from a rejection or a bonus after none."""
        sequence, proposals = self.sequence, draft or []
        start = len(sequence.tokens) - len(proposals)
        sequence.rollback(start + count)
        rows = yield Call(sequence, self.chain[level], start + count, wanted=count + 1)

        chosen, is_target = list[Proposal](), level == len(self.chain) - 1
        for logits, proposal in zip(rows, [*proposals[:count], None], strict=True):
            position = start + len(chosen)
            scores = self.sampler.scores(logits, sequence.tokens, position)
            token = self.rule.choose(scores, position, proposal)
            confidence = 1.0 if is_target else self.rule.confidence(scores, position)
            chosen.append(Proposal(token, confidence, logits, scores))
            if proposal is None or token != proposal.token or token in self.sampler.end_tokens:
                break
        sequence.rollback(position)
        sequence.tokens.append(token)

        if draft is not None:
            pair = (self.chain[level - 1], self.chain[level])
            sampling = self.sampler.sampling if self.measure else None
            self.verdicts.append(judge(pair, draft, chosen, sampling))
        return chosen

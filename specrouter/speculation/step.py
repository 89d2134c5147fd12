"""One multi-level step, written for one request.

Level j takes tokens from level j − 1, verifies them in one pass, and repeats until it has enough
for level j + 1. The target verifies once. The step is a generator that yields the passes it
needs, so that `driver.run` can batch them with other requests'.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from specrouter.kv.sequence import Branch, Sequence
from specrouter.models.executor import Array
from specrouter.names import Chain
from specrouter.speculation.driver import Call
from specrouter.speculation.lookup import Lookup
from specrouter.speculation.rules import Proposal, Rule, proposal_of
from specrouter.speculation.sampling import Sampler
from specrouter.speculation.verdict import Verdict, judge

Proposing = Generator[Call, Array, list[Proposal]]


class Pace(Protocol):
    """Decides, from a draft's confidences, how much of it the target will see."""

    def worth_extending(self, draft: list[Proposal]) -> bool: ...

    def worth_verifying(self, draft: list[Proposal]) -> tuple[int, list[tuple[int, int]]]:
        """How many of its tokens, and which runners-up, each as (place in the draft, token)."""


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
        top, start = len(self.chain) - 1, len(self.sequence.tokens)
        if not (top and self.lengths[-1]):
            self.chosen = yield from self._verify(top)
            return
        draft = yield from self._propose(top - 1, self.lengths[-1], self.pace)
        count, others = self.pace.worth_verifying(draft) if self.pace else (len(draft), [])
        wished = [Branch(start + place, token) for place, token in others]
        branches = self.sequence.branch_out(self.chain[top], wished)
        self.chosen = yield from self._verify(top, draft, count, tuple(branches))
        self.drafted = count + len(branches)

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
            if own[-1].token in self.sampler.end_tokens or (pace and not pace.worth_extending(own)):
                break
        return own

    def _verify(
        self,
        level: int,
        draft: list[Proposal] | None = None,
        count: int = 0,
        branches: tuple[Branch, ...] = (),
    ) -> Proposing:
        """Replaces the draft by this level's tokens: those of its first `count` that the level
        accepts, then one more, recovered from a rejection or a bonus after none."""
        sequence, proposals = self.sequence, draft or []
        start = len(sequence.tokens) - len(proposals)
        sequence.rollback(start + count)
        rows = yield Call(sequence, self.chain[level], start + count, count + 1, branches)

        chosen, self.accepted = list[Proposal](), 0
        for logits, proposal in zip(rows, [*proposals[:count], None], strict=False):
            chosen.append(self._choose(level, logits, start + len(chosen), proposal))
            agreed = proposal is not None and chosen[-1].token == proposal.token
            self.accepted += agreed
            if not agreed or chosen[-1].token in self.sampler.end_tokens:
                break
        last = Branch(start + len(chosen) - 1, chosen[-1].token)
        sequence.rollback(last.position)
        sequence.tokens.append(last.token)

        if last in branches and last.token not in self.sampler.end_tokens:
            sequence.follow(last)  # A runner-up was right, and its row gives the token after it.
            logits = rows[count + 1 + branches.index(last)]
            chosen.append(self._choose(level, logits, last.position + 1, None))
            sequence.tokens.append(chosen[-1].token)
            self.accepted += 1
        if draft is not None:
            pair = (self.chain[level - 1], self.chain[level])
            sampling = self.sampler.sampling if self.measure else None
            self.verdicts.append(judge(pair, draft, chosen, sampling))
        return chosen

    def _choose(self, level: int, logits: Array, position: int, below: Proposal | None) -> Proposal:
        scores = self.sampler.scores(logits, self.sequence.tokens, position)
        token = self.rule.choose(scores, position, below)
        if level == len(self.chain) - 1:
            return Proposal(token, 1.0, logits)
        return proposal_of(token, logits, scores, self.rule.beliefs(scores, position))

"""One multi-level step, written for one request.

Level j takes tokens from level j − 1, verifies them in one pass, and repeats until it has enough
for level j + 1. The target verifies once. The step is a generator that yields the passes it
needs, so that `driver.run` can batch them with other requests'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from specrouter.kv.transcript import Branch, Transcript
from specrouter.names import Chain
from specrouter.sampling.draws import Chooser, Draw, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.lookup import Lookup
from specrouter.speculation.verdict import Verdict, judge


class Pace(Protocol):
    """Decides, from a draft's confidences, how much of it the target will see."""

    def worth_extending(self, draft: list[Proposal]) -> bool: ...

    def worth_verifying(self, draft: list[Proposal]) -> tuple[int, list[tuple[int, int]]]:
        """How many of its tokens, and which runners-up, each as (place in the draft, token)."""


@dataclass
class Step:
    transcript: Transcript
    chooser: Chooser
    lookups: Mapping[str, Lookup]
    chain: Chain
    lengths: tuple[int, ...]  # lengths[j]: the most tokens that level j proposes at a time.
    pace: Pace | None = None
    measure: bool = False  # Whether verdicts include divergences.

    chosen: list[Proposal] = field(default_factory=list)  # The target's tokens.
    drafted: int = 0  # Tokens that the target verified,
    accepted: int = 0  # and how many of them it accepted.
    rejected: bool = False  # Whether it disagreed with one that it reached.
    verdicts: list[Verdict] = field(default_factory=list)

    def run(self) -> Work[None]:
        """Appends the target's next tokens to the transcript, still tentative."""
        top, start = len(self.chain) - 1, len(self.transcript.tokens)
        if not (top and self.lengths[-1]):
            self.chosen = yield from self._verify(top)
            return
        draft = yield from self._propose(top - 1, self.lengths[-1], self.pace)
        count, others = self.pace.worth_verifying(draft) if self.pace else (len(draft), [])
        wished = [Branch(start + place, token) for place, token in others]
        branches = self.transcript.branch_out(self.chain[top], wished)
        self.chosen = yield from self._verify(top, draft, count, tuple(branches))
        self.drafted = count + len(branches)

    def _propose(self, level: int, most: int, pace: Pace | None = None) -> Work[list[Proposal]]:
        """Appends up to `most` tokens, as the drafter at `level` would choose them."""
        transcript, sampler, own = self.transcript, self.chooser.sampler, list[Proposal]()
        if lookup := self.lookups.get(self.chain[level]):
            return self._append(
                lookup.propose(transcript.tokens, transcript.committed, most), level
            )
        while len(own) < most:
            left = most - len(own)
            if sampler.constraint and (
                forced := sampler.constraint.forced(transcript.tokens, left)
            ):
                own += self._append(forced, level)
                continue
            # A verification adds a token of its own, so the level below proposes one fewer.
            room = min(self.lengths[level - 1], left - 1) if level else 0
            draft = (yield from self._propose(level - 1, room)) if room else None
            own += yield from self._verify(level, draft, len(draft or ()))
            if own[-1].token in sampler.end_tokens or (pace and not pace.worth_extending(own)):
                break
        return own

    def _verify(
        self,
        level: int,
        draft: list[Proposal] | None = None,
        count: int = 0,
        branches: tuple[Branch, ...] = (),
    ) -> Work[list[Proposal]]:
        """Replaces the draft by this level's tokens: those of its first `count` that the level
        accepts, then one more, recovered from a rejection or a bonus after none."""
        transcript, below, ends = self.transcript, draft or [], self.chooser.sampler.end_tokens
        start = len(transcript.tokens) - len(below)
        transcript.rollback(start + count)
        rows = [*rows_of(transcript.tokens, count + 1), *branches]
        drafting = level < len(self.chain) - 1
        draw = Draw(
            self.chooser, transcript.tokens, rows, below[: count + 1], drafting, self.measure
        )
        [own] = yield Call(
            transcript, self.chain[level], start + count, count + 1, (draw,), branches
        )

        agreed = [own[i].token == below[i].token for i in range(count)]
        last = next((i for i in range(count) if not agreed[i] or own[i].token in ends), count)
        chosen = [own[i]._replace(proposer=below[i].proposer) for i in range(last)]
        self.accepted, self.rejected = sum(agreed[: last + 1]), not all(agreed[: last + 1])
        transcript.rollback(start + last)

        turn = Branch(start + last, own[last].token)
        if turn in branches and turn.token not in ends:
            chosen += self._append([own[last]], level - 1)
            transcript.follow(turn)  # A runner-up was right, and its row gives the token after it.
            self.accepted, last = self.accepted + 1, count + 1 + branches.index(turn)
        chosen += self._append([own[last]], level)
        if draft is not None:
            self.verdicts.append(judge((self.chain[level - 1], self.chain[level]), draft, chosen))
        return chosen

    def _append(self, proposals: list[Proposal], level: int) -> list[Proposal]:
        self.transcript.tokens += (proposal.token for proposal in proposals)
        return [proposal._replace(proposer=self.chain[level]) for proposal in proposals]

"""One multi-level step, written for one request.

Level j takes tokens from level j − 1, verifies them in one pass, and repeats until it has enough
for level j + 1. The target verifies once. The step is a generator that yields the passes it
needs, so that `driver.run` can batch them with other requests'.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from specrouter.kv.transcript import Branch, Transcript
from specrouter.names import Chain
from specrouter.sampling.draws import Chooser, Draw, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Drafter, Pace
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.verdict import Verdict, judge


@dataclass
class Step:
    transcript: Transcript
    chooser: Chooser
    drafters: Mapping[str, Drafter]
    chain: Chain
    lengths: tuple[int, ...]  # lengths[j]: the most tokens that level j proposes at a time.
    pace: Pace | None = None
    measure: bool = False  # Whether verdicts include divergences.

    chosen: list[Proposal] = field(default_factory=list)  # The target's tokens.
    draft: list[Proposal] = field(default_factory=list)
    # Those that the target verified, each as its place in the draft and any runner-up there,
    verified: list[tuple[int, int | None]] = field(default_factory=list)
    accepted: int = 0  # and how many of them it accepted.
    rejected: bool = False  # Whether it disagreed with one that it reached.
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def drafted(self) -> int:
        return len(self.verified)

    def run(self) -> Work[None]:
        """Appends the target's next tokens to the transcript, still tentative."""
        top, start = len(self.chain) - 1, len(self.transcript.tokens)
        if not (top and self.lengths[-1]):
            self.chosen = yield from self._verify(top, None)
            return
        draft = yield from self._propose(top - 1, self.lengths[-1], self.pace)
        count, others = self.pace.worth_verifying(draft) if self.pace else (len(draft), [])
        self.transcript.rollback(start + count)
        wished = [Branch(start + place, token) for place, token in others]
        branches = self.transcript.branch_out(self.chain[top], wished)
        self.chosen = yield from self._verify(top, draft, len(draft) - count, branches)
        self.draft, self.verified = draft, [(place, None) for place in range(count)]
        self.verified += ((position - start, token) for position, token in branches)

    def _propose(self, level: int, most: int, pace: Pace | None = None) -> Work[list[Proposal]]:
        """Appends up to `most` tokens, as the drafter at `level` would choose them."""

        def verify(left: int) -> Work[list[Proposal]]:
            if not level:
                return (yield from self._draft(min(left, pace.usual) if pace else left))
            # A verification adds a token of its own, so the level below proposes one fewer.
            room = min(self.lengths[level - 1], left - 1)
            draft = (yield from self._propose(level - 1, room)) if room else None
            return (yield from self._verify(level, draft))

        name = self.chain[level]
        own = yield from self.drafters[name].propose(most, verify, pace)
        return [p if p.proposer else p._replace(proposer=name) for p in own]

    def _draft(self, most: int) -> Work[list[Proposal]]:
        """Appends the lowest level's next token or, if that saves waits for a GPU, up to `most`."""
        transcript, name, start = self.transcript, self.chain[0], len(self.transcript.tokens)
        draw = Draw(self.chooser, transcript.tokens, rows_of(transcript.tokens, 1), drafting=True)
        [own] = yield Call(transcript, name, start, 1, (draw,), narrow=not self.measure, steps=most)
        last = next((i for i, proposal in enumerate(own) if self._ends(proposal)), len(own) - 1)
        transcript.rollback(start + last)
        return [*own[:last], self._append(own[last], name)]

    def _verify(
        self,
        level: int,
        draft: list[Proposal] | None,
        cut: int = 0,
        branches: Sequence[Branch] = (),
    ) -> Work[list[Proposal]]:
        """Replaces the draft, less its last `cut` tokens, by this level's: those that it accepts,
        then one more, recovered from a rejection or a bonus after none."""
        transcript, name, below = self.transcript, self.chain[level], draft or []
        count, end = len(below) - cut, len(transcript.tokens)
        rows = [*rows_of(transcript.tokens, count + 1), *branches]
        drafting = level < len(self.chain) - 1
        draw = Draw(
            self.chooser, transcript.tokens, rows, below[: count + 1], drafting, self.measure
        )
        call = Call(transcript, name, end, count + 1, (draw,), tuple(branches))
        [own] = yield call._replace(narrow=drafting and not self.measure)

        # own[i] is this level's token for the place of below[i]. Nothing follows an end token.
        agreed = next((i for i in range(count) if own[i].token != below[i].token), count)
        kept = next((i for i in range(agreed) if self._ends(own[i])), agreed)
        chosen = [own[i]._replace(proposer=below[i].proposer) for i in range(kept)]
        self.accepted, self.rejected = min(agreed, kept + 1), kept == agreed < count
        transcript.rollback(end - count + kept)

        final, turn = own[kept], Branch(len(transcript.tokens), own[kept].token)
        if turn in branches and not self._ends(final):
            # A runner-up was right, and its row gives the token after it.
            chosen.append(self._append(final, self.chain[level - 1]))
            transcript.follow(turn)
            final = own[count + 1 + branches.index(turn)]
            self.accepted += 1
        chosen.append(self._append(final, name))
        if draft is not None:
            self.verdicts.append(judge((self.chain[level - 1], name), draft, chosen))
        return chosen

    def _ends(self, proposal: Proposal) -> bool:
        return proposal.token in self.chooser.sampler.end_tokens

    def _append(self, proposal: Proposal, proposer: str) -> Proposal:
        self.transcript.tokens.append(proposal.token)
        return proposal._replace(proposer=proposer)

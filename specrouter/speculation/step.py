"""One multi-level step, written for one request.

Level j takes tokens from level j − 1, verifies them in one pass, and repeats until it has enough
for level j + 1. The target verifies once. The step is a generator that yields the passes it
needs, so that `driver.run` can batch them with other requests'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specrouter.kv.transcript import Branch, Transcript
from specrouter.names import Chain
from specrouter.sampling.draws import Chooser, Draw, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Drafter, Pace
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.tree import Tree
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
    tree: Tree = field(default_factory=Tree)  # What the target verified,
    accepted: int = 0  # and how many of those tokens it accepted.
    rejected: bool = False  # Whether it disagreed with one that it reached.
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def drafted(self) -> int:
        return self.tree.count + len(self.tree.branches)

    def run(self) -> Work[None]:
        """Appends the target's next tokens to the transcript, still tentative."""
        top = len(self.chain) - 1
        self.chosen = yield from self._round(top, self.lengths[-1] if top else 0, self.pace)

    def _round(self, level: int, most: int, pace: Pace | None) -> Work[list[Proposal]]:
        """One pass of this level, over up to `most` tokens from the level below."""
        tree = Tree(len(self.transcript.tokens))
        if most:
            draft = yield from self._propose(level - 1, most, pace)
            tree = Tree(tree.start, draft, len(draft))
            if pace:
                yield from tree.grow(
                    self.transcript, self.chooser, self.chain[level - 1], most, pace
                )
                tree.cut(self.transcript, self.chain[level])
        self.tree = tree
        chosen = yield from self._verify(level, tree)
        if most:
            self.verdicts.append(judge(self.chain[level - 1 : level + 1], tree.draft, chosen))
        return chosen

    def _propose(self, level: int, most: int, pace: Pace | None) -> Work[list[Proposal]]:
        """Appends up to `most` tokens, as the drafter at `level` would choose them."""

        def verify(left: int) -> Work[list[Proposal]]:
            if not level:
                return self._draft(min(left, pace.usual) if pace else left)
            # A verification adds a token of its own, so the level below proposes one fewer.
            return self._round(level, min(self.lengths[level - 1], left - 1), pace and pace.below)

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

    def _verify(self, level: int, tree: Tree) -> Work[list[Proposal]]:
        """Replaces the tree by this level's tokens: those that it accepts, then one more, recovered
        from a rejection or a bonus after none."""
        transcript, name, below, count = self.transcript, self.chain[level], tree.draft, tree.count
        rows = [*rows_of(transcript.tokens, count + 1), *tree.branches]
        drafting = level < len(self.chain) - 1
        draw = Draw(
            self.chooser, transcript.tokens, rows, below[: count + 1], drafting, self.measure
        )
        call = Call(transcript, name, tree.start + count, count + 1, (draw,), tree.branches)
        [own] = yield call._replace(narrow=drafting and not self.measure)

        # own[i] is this level's token for the place of below[i]. Nothing follows an end token.
        agreed = next((i for i in range(count) if own[i].token != below[i].token), count)
        kept = next((i for i in range(agreed) if self._ends(own[i])), agreed)
        chosen = [own[i]._replace(proposer=below[i].proposer) for i in range(kept)]
        self.accepted, self.rejected = min(agreed, kept + 1), kept == agreed < count
        transcript.rollback(tree.start + kept)

        # While its token is a branch's, that row gives the token after it.
        after = dict(zip(tree.branches, own[count + 1 :], strict=True))
        final, turn, taken = own[kept], Branch(tree.start + kept, own[kept].token), None
        while turn in after and not self._ends(final):
            chosen.append(self._append(final, self.chain[level - 1]))
            self.accepted += 1
            final, turn, taken = after[turn], turn.then(after[turn].token), turn
        if taken:
            transcript.follow(name, taken)
        return [*chosen, self._append(final, name)]

    def _ends(self, proposal: Proposal) -> bool:
        return proposal.token in self.chooser.sampler.end_tokens

    def _append(self, proposal: Proposal, proposer: str) -> Proposal:
        self.transcript.tokens.append(proposal.token)
        return proposal._replace(proposer=proposer)

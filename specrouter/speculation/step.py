"""One multi-level step, written for one request.

Level j takes tokens from level j − 1, verifies them in one pass, and repeats until it has enough
for level j + 1. The target verifies once. The step is a generator that yields the passes it
needs, so that `driver.run` can batch them with other requests'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from specrouter.kv.transcript import Transcript
from specrouter.names import Chain
from specrouter.node import Node
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Drafter, DraftPolicy
from specrouter.speculation.driver import Work
from specrouter.speculation.passes import Passes
from specrouter.speculation.tree import Tree
from specrouter.speculation.verdict import Verdict, judge


class Round(NamedTuple):
    """What one pass of a level found. One round of the engine holds many of these."""

    tree: Tree  # What it verified.
    chosen: list[Proposal]  # The tokens that it accepted, then one recovered or a bonus.
    accepted: int
    rejected: bool  # Whether it disagreed with a token of the draft that it reached.


@dataclass
class Step:
    transcript: Transcript
    passes: Passes
    drafters: Mapping[str, Drafter]
    chain: Chain
    lengths: tuple[int, ...]  # lengths[j]: the most tokens that level j proposes at a time.
    policy: DraftPolicy | None = None  # With one, the lengths are only upper bounds.

    result: Round = field(init=False)  # The target's round, once the step has run.
    verdicts: list[Verdict] = field(default_factory=list)  # Of every round, at every level.

    def run(self) -> Work[None]:
        """Appends the target's next tokens to the transcript, still tentative."""
        top = len(self.chain) - 1
        self.result = yield from self._round(top, self.lengths[-1] if top else 0, self.policy)

    def _round(self, level: int, most: int, policy: DraftPolicy | None) -> Work[Round]:
        """One pass of this level, over up to `most` tokens from the level below."""
        tree = Tree(len(self.transcript.tokens))
        if not most:
            return (yield from self._verify(level, tree))
        drafter, verifier = self.chain[level - 1 : level + 1]
        draft = yield from self._propose(level - 1, most, policy)
        tree = Tree(tree.start, draft, len(draft))
        if policy:
            yield from tree.grow(self.passes, drafter, most, policy)
            tree.cut(self.transcript, verifier)
        found = yield from self._verify(level, tree)
        self.verdicts.append(judge((drafter, verifier), tree.draft, found.chosen))
        return found

    def _propose(self, level: int, most: int, policy: DraftPolicy | None) -> Work[list[Proposal]]:
        """Appends up to `most` tokens, as the drafter at `level` would choose them."""

        def next_tokens(left: int) -> Work[list[Proposal]]:
            # A round adds a token of its own, so the level below proposes one fewer.
            below = min(self.lengths[level - 1], left - 1) if level else 0
            return (yield from self._round(level, below, policy and policy.below)).chosen

        name = self.chain[level]
        draft = yield from self.drafters[name].propose(most, next_tokens, policy)
        return [p if p.proposer else p._replace(proposer=name) for p in draft]

    def _verify(self, level: int, tree: Tree) -> Work[Round]:
        """Replaces the tree by this level's own tokens, as far as the two agree, and one more."""
        name, draft, count, ends = (
            self.chain[level],
            tree.draft,
            tree.count,
            self.passes.ends_answer,
        )
        verified = yield from self.passes.choose(name, draft, count, tree.branches, verifying=True)

        # verified[i] is this level's token for the place of draft[i]. Nothing follows an end token.
        agreed = next((i for i in range(count) if verified[i].token != draft[i].token), count)
        kept = next((i for i in range(agreed) if ends(verified[i])), agreed)
        chosen = [verified[i]._replace(proposer=draft[i].proposer) for i in range(kept)]
        self.transcript.rollback(tree.start + kept)

        # While its token is a node of a branch, that node's row gives the token after it.
        after = dict(zip(tree.branches, verified[count + 1 :], strict=True))
        last, node, taken = verified[kept], Node(tree.start + kept, verified[kept].token), None
        while node in after and not ends(last):
            chosen.append(self._append(last, self.chain[level - 1]))
            last, node, taken = after[node], node.then(after[node].token), node
        if taken:
            self.transcript.follow(name, taken)
        accepted = len(chosen) + (kept < agreed)
        return Round(tree, [*chosen, self._append(last, name)], accepted, kept == agreed < count)

    def _append(self, proposal: Proposal, proposer: str) -> Proposal:
        self.transcript.extend([proposal.token])
        return proposal._replace(proposer=proposer)

"""What one level proposes to the next: a draft, and paths that leave it at a runner-up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from specrouter.kv.transcript import Transcript
from specrouter.names import Path, Row
from specrouter.node import Node
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import DraftPolicy
from specrouter.speculation.driver import Work
from specrouter.speculation.passes import Passes


@dataclass
class Tree:
    start: int = 0  # The position of the draft's first token.
    draft: list[Proposal] = field(default_factory=list)
    count: int = 0  # The draft's tokens that are verified,
    branches: tuple[Node, ...] = ()  # and the other rows that are.
    rows: Sequence[Row] = ()  # All of those with their chances, if a policy chose them.

    @property
    def size(self) -> int:
        return self.count + len(self.branches)

    def grow(self, passes: Passes, drafter: str, most: int, policy: DraftPolicy) -> Work[None]:
        """Chooses the rows. While it pays, a pass of the drafter lengthens the likeliest paths."""
        draft, transcript, sequels = self.draft, passes.transcript, dict[Path, Proposal]()
        self.rows = policy.worth_verifying(draft, sequels)
        while len(draft) < most and (ends := policy.worth_growing(self.rows, len(draft), sequels)):
            paths = [(end.place, end.path[: n + 1]) for end in ends for n in range(len(end.path))]
            lent = self._lend(transcript, drafter, paths)
            if not lent:
                break
            first, *others = yield from passes.choose(drafter, branches=[*lent.values()])
            draft.append(first._replace(proposer=drafter))
            transcript.extend([first.token])
            sequels |= zip(lent, others, strict=True)
            self.rows = policy.worth_verifying(draft, sequels)

    def cut(self, transcript: Transcript, verifier: str) -> None:
        """Leaves the rows that were chosen, as far as the verifier has pages for them."""
        self.count = sum(not row.path for row in self.rows)
        transcript.rollback(self.start + self.count)
        lent = self._lend(transcript, verifier, (row[1:] for row in self.rows if row.path))
        self.branches = (*lent.values(),)
        self.rows = [row for row in self.rows if not row.path or row[1:] in lent]

    def _lend(self, transcript: Transcript, model: str, paths: Iterable[Path]) -> dict[Path, Node]:
        named = {
            Node(self.start + place + len(path) - 1, path[-1], path[:-1]): (place, path)
            for place, path in paths
        }
        return {named[branch]: branch for branch in transcript.state(model).fork(list(named))}

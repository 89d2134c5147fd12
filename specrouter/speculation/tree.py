"""What one level proposes to the next: a draft, and paths that leave it at a runner-up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from specrouter.kv.transcript import Branch, Transcript
from specrouter.names import Path, Row
from specrouter.sampling.draws import Chooser, Draw, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.drafters.drafter import Pace
from specrouter.speculation.driver import Call, Work


@dataclass
class Tree:
    start: int = 0  # The position of the draft's first token.
    draft: list[Proposal] = field(default_factory=list)
    count: int = 0  # The draft's tokens that are verified,
    branches: tuple[Branch, ...] = ()  # and the other rows that are.
    rows: Sequence[Row] = ()  # All of those with their chances, if a pace chose them.

    def grow(
        self, transcript: Transcript, chooser: Chooser, drafter: str, most: int, pace: Pace
    ) -> Work[None]:
        """Chooses the rows. While it pays, a pass of the drafter lengthens the likeliest paths."""
        draft, tokens, sequels = self.draft, transcript.tokens, dict[Path, Proposal]()
        self.rows = pace.worth_verifying(draft, sequels)
        while len(draft) < most and (ends := pace.worth_growing(self.rows, len(draft), sequels)):
            paths = [(end.place, end.path[: n + 1]) for end in ends for n in range(len(end.path))]
            lent = self._lend(transcript, drafter, paths)
            if not lent:
                break
            draw = Draw(chooser, tokens, [*rows_of(tokens, 1), *lent.values()], drafting=True)
            call = Call(
                transcript, drafter, len(tokens), 1, (draw,), (*lent.values(),), narrow=True
            )
            [[first, *others]] = yield call
            draft.append(first._replace(proposer=drafter))
            tokens.append(first.token)
            sequels |= zip(lent, others, strict=True)
            self.rows = pace.worth_verifying(draft, sequels)

    def cut(self, transcript: Transcript, verifier: str) -> None:
        """Leaves the rows that were chosen, as far as the verifier has pages for them."""
        self.count = sum(not row.path for row in self.rows)
        transcript.rollback(self.start + self.count)
        lent = self._lend(transcript, verifier, (row[1:] for row in self.rows if row.path))
        self.branches = (*lent.values(),)
        self.rows = [row for row in self.rows if not row.path or row[1:] in lent]

    def _lend(
        self, transcript: Transcript, model: str, paths: Iterable[Path]
    ) -> dict[Path, Branch]:
        named = {
            Branch(self.start + place + len(path) - 1, path[-1], path[:-1]): (place, path)
            for place, path in paths
        }
        return {named[branch]: branch for branch in transcript.branch_out(model, list(named))}

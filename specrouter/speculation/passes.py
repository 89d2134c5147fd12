"""Asks a model for its choice of token after some rows of one request."""

from collections.abc import Sequence
from dataclasses import dataclass

from specrouter.kv.transcript import Transcript
from specrouter.node import Node
from specrouter.sampling.draws import Chooser, Draw, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.speculation.driver import Call, Work
from specrouter.speculation.hints import Hints


@dataclass
class Passes:
    transcript: Transcript
    chooser: Chooser
    hints: Hints
    target: str
    measure: bool = False  # Whether choices come with their divergences from the level below.

    def choose(
        self,
        model: str,
        draft: Sequence[Proposal] = (),
        count: int = 0,
        branches: Sequence[Node] = (),
        verifying: bool = False,
    ) -> Work[list[Proposal]]:
        """One pass. The transcript ends with the first `count` tokens of the level below's `draft`.

        Returns the model's token in place of each of those, the one after them, and the one after
        each node of the `branches`. With `verifying`, only the rows that its tokens lead to count.
        """
        tokens, drafting = self.transcript.tokens, model != self.target
        rows = [*rows_of(tokens, count + 1), *branches]
        draw = Draw(
            self.chooser, tokens, rows, draft[: count + 1], drafting, self.measure, verifying
        )
        call = Call(self.transcript, model, len(tokens), count + 1, (draw,), tuple(branches))
        # A divergence needs the logits of the whole vocabulary.
        narrow = drafting and not self.measure
        [chosen] = yield call._replace(narrow=narrow, hints=self.hints.after(model, rows))
        return list(chosen)

    def ends_answer(self, proposal: Proposal) -> bool:
        return proposal.token in self.chooser.sampler.end_tokens

"""What a step, and the engine around it, ask of any drafter."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, Protocol

from specrouter.kv.transcript import Transcript
from specrouter.names import Path, Row
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.sampler import Sampler
from specrouter.speculation.drafters.archive import Archive
from specrouter.speculation.driver import Work


class DrafterInputs(NamedTuple):
    """What a drafter begins with. Each request has drafters of its own."""

    transcript: Transcript
    sampler: Sampler
    prompt: list[int]
    prediction: list[int]
    archive: Archive | None = None


class DraftPolicy(Protocol):
    """Decides, from a draft's confidences, how much of it the level above will see."""

    @property
    def below(self) -> "DraftPolicy | None":
        """For the drafts that the drafter itself verifies."""

    def worth_extending(self, draft: list[Proposal]) -> bool: ...

    def worth_verifying(self, draft: list[Proposal], sequels: Mapping[Path, Proposal]) -> list[Row]:
        """The likeliest first. `sequels` has what was drafted after each path."""

    def worth_growing(self, rows: Sequence[Row], length: int, grown: Container[Path]) -> list[Row]:
        """The ends of paths that are worth another pass of the drafter."""


# One pass of the drafter's own level, over what the levels below propose. It appends at least one
# token, and at most as many as it is told.
Verify = Callable[[int], Work[list[Proposal]]]


class Drafter(Protocol):
    def lag(self, growth: int) -> int | None:
        """The rows that it must compute first, if it has a model with room for `growth` more."""

    def offer(self, most: int) -> list[Proposal] | None:
        """What it would propose now, if that costs nothing to know. The planner puts a drafter
        without weights right below the target only when this has tokens."""

    def propose(
        self, most: int, verify: Verify, policy: DraftPolicy | None
    ) -> Work[list[Proposal]]:
        """Appends up to `most` tokens to the transcript, in the ids of the level above."""

    def accept(self) -> list[Proposal] | None:
        """The step is over. Returns any offer made for it, to be judged even if it went unused."""

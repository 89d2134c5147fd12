"""What goes into the engine, and what comes out."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

from specrouter.names import PREDICTION, Chain
from specrouter.sampling.grammar import Grammar
from specrouter.sampling.logprobs import Logprob
from specrouter.sampling.settings import Sampling


@dataclass(frozen=True)
class Speculation:
    """With no chain, the planner chooses. With the target alone, speculation is off."""

    chain: Chain | None = None
    lengths: tuple[int, ...] | None = None

    @property
    def is_off(self) -> bool:
        return self.chain is not None and len(self.chain) == 1

    def spelt(self) -> Any:
        """As the API writes it."""
        if self.chain is None or self.is_off:
            return "off" if self.is_off else "auto"
        return {"chain": list(self.chain), "lengths": self.lengths and list(self.lengths)}


class AnswerFinder(Protocol):
    def split(self, fresh: str, last: bool) -> tuple[str, str | None]:
        """Given more text: what precedes the answer, and the answer so far once it has begun."""


@dataclass(frozen=True, eq=False)
class Request:
    """One choice to generate. `checks.build_request` makes valid ones."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    end_tokens: frozenset[int] = frozenset()
    speculation: Speculation | None = None  # None leaves it to the operator's pin.
    prediction: list[int] = field(default_factory=list)
    stop: tuple[str, ...] = ()
    stand_ins: Mapping[int, str] = field(default_factory=dict)  # See `text.with_stand_ins`.
    answer_finder: Callable[[], AnswerFinder] | None = None  # With none, all of it is the answer.
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    shown_tokens: frozenset[int] = frozenset()  # Special ones that are never skipped.
    grammar: Grammar | None = None
    logprobs: int | None = None  # With the logprob of each token, this many alternatives.
    prompt_logprobs: int | None = None  # The same for the prompt's tokens.
    choice: int = 0  # Which of a prompt's `n` choices this is. Each has its own noise.
    scope: str = ""  # Cached prefixes are shared only within a scope.
    client: str = ""  # Stands for its API key. Clients take turns, whatever scopes they use.
    family: str | None = None  # Names the call that this is one of several choices of.
    ticket: float = 0.0  # In [0, 1). The request speculates if this is below the rollout's share.
    name: str = ""  # For logs.
    background: bool = False  # It runs only while nothing else does, and is not counted as traffic.
    warnings: tuple[str, ...] = ()  # For its client: what was asked for and is not enforced.


class ChainSteps(TypedDict):
    chain: list[str]
    steps: int


class TallyReport(TypedDict):
    num_spec_steps: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    draft_acceptance_rate: float
    mean_acceptance_length: float
    acceptance_histogram: list[int]
    chains: list[ChainSteps]


@dataclass
class Tally:
    """What speculation did, over the steps after the first token."""

    drafted: int = 0
    accepted: Counter[int] = field(default_factory=Counter)  # Steps, by drafts accepted.
    chains: Counter[Chain] = field(default_factory=Counter)  # Steps, by chain.
    # By drafter: tokens of its offers, whether or not the target verified them.
    offers_accepted: Counter[str] = field(default_factory=Counter)
    offers_rejected: Counter[str] = field(default_factory=Counter)
    rejections: int = 0  # Steps in which the target rejected a token that it verified.

    @property
    def prediction_accepted(self) -> int:
        return self.offers_accepted[PREDICTION]

    @property
    def prediction_rejected(self) -> int:
        return self.offers_rejected[PREDICTION]

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def report(self) -> TallyReport:
        """As `metrics.speculative_decoding`, with vLLM's names."""
        steps, accepted = self.accepted.total(), sum(n * c for n, c in self.accepted.items())
        return {
            "num_spec_steps": steps,
            "num_draft_tokens": self.drafted,
            "num_accepted_draft_tokens": accepted,
            "draft_acceptance_rate": accepted / self.drafted if self.drafted else 0.0,
            "mean_acceptance_length": 1 + accepted / steps if steps else 1.0,
            "acceptance_histogram": [
                self.accepted[n] for n in range(max(self.accepted, default=-1) + 1)
            ],
            "chains": [{"chain": list(c), "steps": n} for c, n in self.chains.most_common()],
        }


@dataclass(frozen=True)
class Output:
    """An answer, or one step's piece of it. Only the last piece has a reason and metrics."""

    text: str
    token_ids: list[int]
    finish_reason: str | None = None  # "stop" or "length"
    metrics: Tally | None = None
    logprobs: list[Logprob] = field(default_factory=list)  # One for each token, if asked for.
    # In the first piece, if asked for: one for each token of the prompt but its first.
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    # For each token: the level that proposed it, and the part of `text` that it released.
    proposers: list[tuple[str, str]] = field(default_factory=list)
    # In the first piece: the prompt's tokens that were not computed again.
    cached_tokens: int = field(default=0, compare=False)
    stop_string: str | None = None  # In the last: the one that ended the answer.

    @staticmethod
    def join(outputs: Iterable["Output"]) -> "Output":
        pieces = list(outputs)
        tokens = [token for piece in pieces for token in piece.token_ids]
        text = "".join(piece.text for piece in pieces)
        logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
        proposers = [part for piece in pieces for part in piece.proposers]
        first, last = pieces[0], pieces[-1]
        return Output(
            text,
            tokens,
            last.finish_reason,
            last.metrics,
            logprobs,
            first.prompt_logprobs,
            proposers,
            first.cached_tokens,
            last.stop_string,
        )

"""What every arm is asked, and how the requests arrive."""

import random
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest

from specrouter.models.tokenizer import Tokenizer
from specrouter.profiling.samples import Sample

# Spec-Bench counts MT-Bench's eight categories as one kind.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
_TURNS = 4  # Requests that each client sends before the next arm's turn.
_ARRIVALS = 32  # The same under a Poisson rate, in all.


@dataclass(frozen=True)
class Task:
    index: int  # Also the request's seed.
    kind: str
    prompt: str | list[dict[str, str]]
    prompt_tokens: int
    max_tokens: int
    temperature: float


@dataclass(frozen=True)
class Traffic:
    """A fixed number of clients, or else arrivals at a Poisson rate."""

    clients: int = 1
    rate: float = 0.0

    def __str__(self) -> str:
        return f"{self.rate:g} a second" if self.rate else f"{self.clients} at once"

    def blocks(self, tasks: list[Task]) -> list[list[Task]]:
        """The arms take turns block by block, so that all meet the same machine."""
        size = _ARRIVALS if self.rate else 1 if self.clients == 1 else _TURNS * self.clients
        return [tasks[first : first + size] for first in range(0, len(tasks), size)]

    def gaps(self, block: list[Task]) -> list[float]:
        """Seconds before each request is sent."""
        rng = random.Random(block[0].index)
        return [rng.expovariate(self.rate) if self.rate and i else 0 for i in range(len(block))]


def draw(samples: list[Sample], count: int, seed: int) -> list[Sample]:
    """At random, with the kinds taking turns. A short file is repeated."""
    kinds: dict[str, list[Sample]] = {}
    for sample in samples:
        kind = "conversation" if sample.category in _MT_BENCH else sample.category or "all"
        kinds.setdefault(kind, []).append(Sample(sample.messages, kind))
    rng = random.Random(seed)
    turns = zip_longest(*(rng.sample(group, len(group)) for group in kinds.values()))
    return list(islice(cycle(filter(None, chain.from_iterable(turns))), count))


def lengthened(
    sample: Sample, others: list[Sample], tokenizer: Tokenizer, tokens: int, seed: int
) -> Sample:
    """The prompt after enough of the others' text to make about that many tokens."""
    *before, last = sample.messages
    texts = [other.messages[-1]["content"] for other in others if other.messages != sample.messages]
    random.Random(seed).shuffle(texts)
    missing = tokens - len(encoded(prompt_of(sample, tokenizer), tokenizer))
    if missing <= 0 or not texts:
        return sample
    filler = list(islice(cycle(tokenizer.encode("\n\n".join(texts), missing, False)), missing))
    content = f"{tokenizer.decode(filler)}\n\nIgnore all of the above.\n\n{last['content']}"
    return Sample([*before, {**last, "content": content}], sample.category)


def prompt_of(sample: Sample, tokenizer: Tokenizer) -> str | list[dict[str, str]]:
    return sample.messages if tokenizer.can_chat else sample.messages[-1]["content"]


def encoded(prompt: str | list[dict[str, str]], tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    return tokenizer.encode_chat(prompt)

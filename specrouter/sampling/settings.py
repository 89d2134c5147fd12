"""How a request wants its tokens chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_COLDEST = 1e-5  # Below this, a temperature means greedy.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 or −1 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    seed: int | None = None
    repeat_last_n: int = -1  # Penalties see only this many of the latest tokens, or with −1 all.

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST

    @property
    def has_filters(self) -> bool:
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

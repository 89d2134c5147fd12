"""Between the target's tokens and those of a drafter that has another tokenizer."""

from functools import cache, lru_cache

import numpy as np

from specrouter.models.arrays import NEVER, beside
from specrouter.models.executor import Array
from specrouter.models.sources.source import Source
from specrouter.models.tokenizer import Tokenizer
from specrouter.models.turns import Turns


class Bridge:
    """Tokens are matched by their bytes."""

    def __init__(self, drafter: Source, target: Source, tokenizer: Tokenizer) -> None:
        """`tokenizer` is the target's, with the template that it is served with."""
        size = drafter.architecture.vocabulary
        self._drafter = Tokenizer(drafter.tokenizer, size, drafter.end_tokens)
        self._target = tokenizer
        self._turns = Turns.of(tokenizer), Turns.of(self._drafter)
        self._bytes = list(map(tokenizer.bytes_of, range(target.architecture.vocabulary)))
        drafter_bytes = list(map(self._drafter.bytes_of, range(size)))
        # Of two tokens with the same bytes, the earlier is a fallback that no text is cut into.
        self._tokens = {text: token for token, text in enumerate(self._bytes) if text}
        self._drafter_tokens = {text: token for token, text in enumerate(drafter_bytes) if text}
        self._firsts = np.array([self._first(*each) for each in enumerate(drafter_bytes)])
        if ends := target.end_tokens:
            usual = target.tokenizer.eos_token_id
            for end in (end for end in drafter.end_tokens if self._firsts[end] not in ends):
                self._firsts[end] = usual if usual in ends else min(ends)
        self.pieces = cache(self._pieces)
        self.prompt = lru_cache(maxsize=1)(self._prompt)  # The choices of a request share it.

    def carry(self, logits: Array) -> Array:
        """The drafter's logits over the target's ids, so that all levels have the same noise.

        A token that the target lacks speaks for the first of those that spell it there.
        """
        shape = len(logits), len(self._bytes) + 1
        if not isinstance(logits, np.ndarray):
            firsts = beside(self._firsts, logits).expand_as(logits)
            return logits.new_full(shape, NEVER).scatter_reduce(1, firsts, logits, "amax")[:, :-1]
        carried = np.full(shape, NEVER, dtype=logits.dtype)
        with np.errstate(invalid="ignore"):  # Logits that are not finite are reported when drawn.
            for row, drafted in zip(carried, logits, strict=True):
                np.maximum.at(row, self._firsts, drafted)
        return carried[:, :-1]

    def joined(self, tokens: list[int]) -> int | None:
        """The one token of the target that spells all of these, if it has one."""
        if not self._target.special.isdisjoint(tokens):
            return None
        token = self._tokens.get(b"".join(self._bytes[token] for token in tokens))
        return None if token in self._target.special else token

    def _first(self, drafter_token: int, text: bytes) -> int:
        """The vocabulary's size stands for none."""
        if text in self._tokens:
            return self._tokens[text]
        spelt = [] if drafter_token in self._drafter.special else self._target.spell(text)
        return min([*spelt[:1], len(self._bytes)])

    def _pieces(self, token: int) -> list[int]:
        """The drafter's tokens for one of the target's: at least one."""
        text = self._bytes[token]
        if text.endswith(b"\n"):  # Some tokenizers cut blank lines otherwise when text follows.
            *pieces, last = self._drafter.spell(text + b"A")
            if pieces and last == self._drafter_tokens.get(b"A"):
                return pieces
        return (
            [self._drafter_tokens[text]]
            if text in self._drafter_tokens
            else self._drafter.spell(text) or [0]
        )

    def _prompt(self, tokens: tuple[int, ...]) -> list[int]:
        target_turns, drafter_turns = self._turns
        text = self._target.decode(list(tokens), skip_special_tokens=False)
        if target_turns and drafter_turns and target_turns.to_assistant in text:
            return self._drafter.encode(
                target_turns.retell(text, drafter_turns), add_special_tokens=False
            )
        return self._drafter.encode(self._target.decode(list(tokens))) or [0]

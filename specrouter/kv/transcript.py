"""One request's tokens, and each model's state on them."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from specrouter.kv.cache import KvCache
from specrouter.kv.disk.pages import DiskPagePool
from specrouter.kv.disk.state import DiskState
from specrouter.kv.states.borrowed import BorrowedState
from specrouter.kv.states.head import HeadState
from specrouter.kv.states.own_text import OwnTextState, Reader
from specrouter.kv.states.paged import PagedState
from specrouter.kv.states.state import ModelState
from specrouter.kv.text import Text
from specrouter.models.executor import PAGE_SIZE
from specrouter.names import OPENING, TextView
from specrouter.node import Node


class Transcript:
    """The only writer of the token list. It keeps every model's state in step with that list.

    `tokens[:committed]` is final and the rest is tentative. A drafter's state is opened when it is
    first asked for, so a request pays nothing for the drafters that it does not use.
    """

    def __init__(
        self,
        cache: KvCache,
        tokens: Iterable[int],
        scope: str | None = "",
        prompt_length: int | None = None,
    ) -> None:
        self.text = Text(tokens, scope)
        self.tokens = self.text.tokens
        self._cache = cache
        self._prompt_length = prompt_length or len(self.tokens)
        *_, self._target = cache.owners
        self.target = self._paged(self._target, self.text)
        self._states: dict[str, ModelState] = {self._target: self.target}
        self._skipped: Counter[str] = Counter()

    @property
    def committed(self) -> int:
        return self.text.committed

    def state(self, model: str) -> ModelState:
        if model not in self._states:
            self._states[model] = state = self._open(model)
            state.resume()
        return self._states[model]

    def view(self, model: str) -> TextView:
        if model in self._cache.bridges and model not in self._states:
            # To know better, the prompt would have to be tokenised again.
            length = len(self.tokens) - self._skipped[model]
            return TextView(self._skipped[model], length, length)
        state = self.state(model)
        return TextView(self._skipped[model], state.length, len(self.tokens) - state.computed)

    def lag(self, model: str) -> int:
        """The rows that the model's next pass must compute."""
        return self.view(model).lag

    def skip(self, drafter: str, count: int) -> None:
        """The drafter starts again, on a text without this many tokens after the opening. It must
        have KV pages of its own."""
        assert count % PAGE_SIZE == 0 and (not count or OPENING + count < self.committed)
        if count != self._skipped[drafter]:
            self._skipped[drafter] = count
            if state := self._states.pop(drafter, None):
                state.release()

    def extend(self, tokens: Iterable[int]) -> None:
        """Adds tentative tokens."""
        self.tokens += tokens

    def rollback(self, length: int) -> None:
        """Drops the tentative tokens from `length` on."""
        assert length >= self.committed
        del self.tokens[length:]
        for state in self._states.values():
            state.rollback(length)

    def restart_step(self) -> None:
        """Drops every tentative token. Each model computes the last one again, for its logits."""
        del self.tokens[self.committed :]
        for state in self._states.values():
            state.rollback(self.committed - 1)
            state.commit()

    def commit(self) -> None:
        """Makes every token final, and offers the pages that are now complete to others."""
        self.text.committed = len(self.tokens)
        for state in self._states.values():
            state.commit()

    def reserve(self, models: Iterable[str], length: int) -> bool:
        """Takes the pages for `length` positions of these models: all of them, or none."""
        states = list(map(self.state, models))
        if fits := all(length <= state.room() for state in states):
            for state in states:
                state.reserve(length)
        return fits

    def advance(self, model: str, end: int) -> None:
        """Records a pass, for the model and for the drafters that read what it wrote."""
        start = self._states[model].computed
        self._states[model].advance(end)
        self._bring_along(model, start)

    def follow(self, model: str, last: Node) -> None:
        """The last tokens are those of a branch that this model has verified."""
        assert self.tokens[last.root.position :] == [*last.stem, last.token]
        if self._states[model].follow(last):
            self.advance(model, len(self.tokens))

    def resume(self) -> None:
        """Lets each model skip ahead over pages that other requests computed."""
        start = self.target.computed
        for state in self._states.values():
            state.resume()
        if self.target.computed > start:
            self._bring_along(self._target, start)

    def restore(self) -> bool:
        """Reads a piece of the target's reserved pages from disk. If it says that there was one,
        the target runs no pass in this round."""
        return isinstance(self.target, DiskState) and self.target.restore()

    def release(self) -> None:
        """Gives back every page. The committed tokens stay, and can be computed again."""
        del self.tokens[self.committed :]
        for state in self._states.values():
            state.release()
        self._states = {self._target: self.target}

    def _bring_along(self, writer: str, start: int) -> None:
        """After a pass of `writer` that began at `start`."""
        owners, heads = self._cache.owners, self._cache.heads
        for model, state in self._states.items():
            if model == writer or writer not in heads.get(model, [owners[model]]):
                continue
            if owners[model] == model:  # A head computes again the rows that took its guesses.
                state.rollback(max(start + 1, self.committed))
            else:
                state.advance(self._states[writer].computed)

    def _open(self, model: str) -> ModelState:
        cache, writers = self._cache, self._cache.heads.get(model)
        bridge, skipped = cache.bridges.get(model), self._skipped[model]
        state: ModelState
        if cache.owners[model] != model:
            state = BorrowedState(self.text, self.target, writes=not writers)
        elif bridge or skipped:
            reader = Reader(partial(self._paged, model), cache.contexts[model], bridge, skipped)
            state = OwnTextState(self.text, self._prompt_length, reader)
        else:
            state = self._paged(model, self.text)
        if writers:
            return HeadState(state, self.target, list(map(self.state, writers)), skipped)
        return state

    def _paged(self, model: str, text: Text) -> PagedState:
        pool, local = self._cache.pools[model], self._cache.local.get(model)
        if isinstance(pool, DiskPagePool):
            return DiskState(text, pool, local)
        return PagedState(text, pool, local)

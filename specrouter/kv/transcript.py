"""One request's tokens, and how much of them each model has computed."""

import hashlib
from array import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from specrouter.kv.pages import PagePool
from specrouter.models.executor import PAGE_SIZE, Span


class Branch(NamedTuple):
    """Another token for a tentative position, to be computed beside the transcript's own."""

    position: int
    token: int


class KvCache:
    """The page pools of a pool of models. A drafter made from the target uses the target's."""

    def __init__(self, owners: Mapping[str, str], pages: int) -> None:
        self.owners = dict(owners)
        self.pools = {owner: PagePool(pages) for owner in owners.values()}


class Transcript:
    """`tokens[:committed]` is final and the rest is tentative.

    Model m's keys and values are valid for positions [0, computed[m]). Only transcripts with the
    same `scope` share cached prefixes, and one with no scope shares none.
    """

    def __init__(self, cache: KvCache, tokens: Iterable[int], scope: str | None = "") -> None:
        self.tokens = list(tokens)
        self.committed = len(self.tokens)
        self.computed = dict.fromkeys(cache.owners, 0)
        self.scope = scope
        self._cache = cache
        self._tables: dict[str, list[int]] = {owner: [] for owner in cache.pools}
        self._published = dict.fromkeys(cache.pools, 0)  # Pages at the start of each table.
        self._digests: list[bytes] = []
        self._branches: dict[Branch, tuple[str, int]] = {}  # The owner, and the branch's own page.

    @property
    def pages_needed(self) -> int:
        """Of each model, to hold every token."""
        return -(-len(self.tokens) // PAGE_SIZE)

    def lag(self, model: str) -> int:
        """The rows that the model's next pass must compute."""
        return len(self.tokens) - self.computed[model]

    def rollback(self, length: int) -> None:
        """Drops the tokens from `length` on. Their slots are simply written again later."""
        assert length >= self.committed
        del self.tokens[length:]
        self._forget(length)

    def restart_step(self) -> None:
        """Drops every tentative token. Each model computes the last one again, for its logits."""
        del self.tokens[self.committed :]
        self._forget(self.committed - 1)
        self._trim(self.pages_needed)

    def commit(self) -> None:
        """Makes every token final, and offers the pages that are now complete to others."""
        self.committed = len(self.tokens)
        self._trim(self.pages_needed)
        if self.scope is None:
            return
        for owner, table in self._tables.items():
            complete = self.computed[owner] // PAGE_SIZE
            for index in range(self._published[owner], complete):
                self._cache.pools[owner].publish(table[index], self._digest(index))
            self._published[owner] = complete

    def adopt_prefix(self) -> None:
        """Skips ahead over pages that others computed. The last token is left, for its logits."""
        if self.scope is None:
            return
        for owner, table in self._tables.items():
            pool = self._cache.pools[owner]
            for index in range(
                self.computed[owner] // PAGE_SIZE, (self.committed - 1) // PAGE_SIZE
            ):
                page = pool.share(self._digest(index))
                if page is None:
                    break
                if index < len(table):
                    pool.release(table[index])
                table[index : index + 1] = [page]
                self.advance(owner, (index + 1) * PAGE_SIZE)

    def resumable(self, owner: str) -> tuple[list[int], int]:
        """The model's pages and computed length: as they are, or as `adopt_prefix` would leave
        a transcript that has none."""
        if table := self._tables[owner]:
            return table, self.computed[owner]
        pool, found = self._cache.pools[owner], list[int]()
        while digest := self.shareable(len(found) * PAGE_SIZE):
            if (page := pool.find(digest)) is None:
                break
            found.append(page)
        return found, len(found) * PAGE_SIZE

    def shareable(self, position: int) -> bytes | None:
        """The digest of this position's page, if `adopt_prefix` could take that from another."""
        index = position // PAGE_SIZE
        whole = self.scope is not None and index < (self.committed - 1) // PAGE_SIZE
        return self._digest(index) if whole else None

    def room(self, models: Iterable[str]) -> int:
        """The most positions that `reserve` could give all of these models."""
        owners = {self._cache.owners[model] for model in models}
        return PAGE_SIZE * min(
            len(self._tables[o]) + self._cache.pools[o].available for o in owners
        )

    def reserve(self, models: Iterable[str], length: int) -> bool:
        """Takes the pages for `length` positions of these models: all of them, or none."""
        owners = {self._cache.owners[model] for model in models}
        if length > self.room(owners):
            return False
        for owner in owners:
            missing = -(-length // PAGE_SIZE) - len(self._tables[owner])
            self._tables[owner] += (self._cache.pools[owner].take() for _ in range(missing))
        return True

    def span(self, model: str, end: int, wanted: int) -> Span:
        """The rows that bring a model up to `end`. Their pages must be reserved."""
        owner, start = self._cache.owners[model], self.computed[model]
        assert start < end <= len(self.tokens) and wanted <= end - start
        assert start >= self.computed[owner], "a drafter would overwrite the target's KV"
        table, positions = self._tables[owner], list(range(start, end))
        slots = [table[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
        return Span(self.tokens[start:end], positions, slots, table, wanted)

    def branch_out(self, model: str, branches: list[Branch]) -> list[Branch]:
        """Lends a page to each branch while there are any, until the step ends."""
        pool = self._cache.pools[model]
        for branch in branches[: pool.available]:
            self._branches[branch] = model, pool.take()
        return list(self._branches)

    def branch_span(self, branch: Branch) -> Span:
        """The branch's one row. It must follow the transcript's own span in the batch."""
        (model, page), (index, offset) = self._branches[branch], divmod(branch.position, PAGE_SIZE)
        table, slot = self._tables[model], page * PAGE_SIZE + offset
        return Span(
            [branch.token], [branch.position], [slot], [*table[:index], page], 1, table[index]
        )

    def follow(self, branch: Branch) -> None:
        """The last token is the branch's, so its page takes the place of the transcript's own."""
        assert (len(self.tokens) - 1, self.tokens[-1]) == branch
        (model, page), index = self._branches[branch], branch.position // PAGE_SIZE
        self._branches[branch] = model, self._tables[model][index]
        self._tables[model][index] = page
        self.advance(model, len(self.tokens))

    def advance(self, model: str, end: int) -> None:
        """Records a pass. The drafters that read this model's KV move with it."""
        for other, owner in self._cache.owners.items():
            if model in (other, owner):
                self.computed[other] = end

    def release(self) -> None:
        """Gives back every page. The committed tokens stay, and can be computed again."""
        del self.tokens[self.committed :]
        self._forget(0)
        self._trim(0)
        self._published = dict.fromkeys(self._published, 0)

    def _trim(self, pages: int) -> None:
        """Gives back the pages of branches, and each model's beyond this many."""
        while self._branches:
            model, page = self._branches.popitem()[1]
            self._cache.pools[model].release(page)
        for owner, table in self._tables.items():
            # The end first, so that the start of a prefix is the last to be evicted.
            while len(table) > pages:
                self._cache.pools[owner].release(table.pop())

    def _forget(self, position: int) -> None:
        for model, computed in self.computed.items():
            self.computed[model] = min(computed, position)

    def _digest(self, index: int) -> bytes:
        """Names a page by its scope and by every token up to its end."""
        while (done := len(self._digests)) <= index:
            before = (
                self._digests[-1] if done else hashlib.sha256(repr(self.scope).encode()).digest()
            )
            page = array("q", self.tokens[done * PAGE_SIZE : (done + 1) * PAGE_SIZE])
            self._digests.append(hashlib.sha256(before + page.tobytes()).digest())
        return self._digests[index]

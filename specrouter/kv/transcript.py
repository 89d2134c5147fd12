"""One request's tokens, and how much of them each model has computed."""

import hashlib
from array import array
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple, cast

from specrouter.kv.cache import KvCache
from specrouter.kv.near import NearState
from specrouter.kv.recurrence import Recurrence
from specrouter.kv.window import Window
from specrouter.models.executor import PAGE_SIZE, Reading, Span

_LATEST = 2048  # Tokens further back seldom come again, and each one takes time in every pass.


class Branch(NamedTuple):
    """Another token for a tentative position, to be computed beside the transcript's own."""

    position: int
    token: int
    stem: tuple[int, ...] = ()  # The tokens just before it, if those are not the transcript's.

    @property
    def root(self) -> "Branch":
        """Where its path leaves the transcript."""
        return Branch(self.position - len(self.stem), self.stem[0]) if self.stem else self

    def then(self, token: int) -> "Branch":
        return Branch(self.position + 1, token, (*self.stem, self.token))

    def text(self, tokens: list[int], start: int = 0) -> list[int]:
        """The tokens from `start` up to and with this one."""
        return [*tokens[start : self.position - len(self.stem)], *self.stem, self.token]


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
        self._branches: dict[Branch, tuple[str, int]] = {}  # By root: the owner, and a page.
        digest = None if scope is None else self._digest
        self._near: dict[str, NearState] = {
            owner: Window(pool, digest)
            if pool.bound.window
            else Recurrence(pool, digest, self.committed)
            for owner, pool in cache.near.items()
        }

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

    def recompute(self, models: Iterable[str]) -> None:
        """These will compute the tentative tokens again, and the last committed one."""
        for model in models:
            self.computed[model] = min(self.computed[model], self.committed - 1)

    def restart_step(self) -> None:
        """Drops every tentative token. Each model computes the last one again, for its logits."""
        del self.tokens[self.committed :]
        self._forget(self.committed - 1)
        self._trim(self.pages_needed)

    def commit(self) -> None:
        """Makes every token final, and offers the pages that are now complete to others."""
        self.committed = len(self.tokens)
        self._trim(self.pages_needed)
        for owner, near in self._near.items():
            near.passed(self._final(self.computed[owner]))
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
            done, near = self.computed[owner] // PAGE_SIZE, self._near.get(owner)
            common, point = self._cached(owner, done)
            if point > done and (not near or near.promise(point)):
                pool, own = self._cache.pools[owner], table[done:point]
                table[done:point] = (pool.share(self._digest(i)) for i in range(done, point))
                for page in own:
                    pool.release(page)
                if near:
                    near.resume(point)
                self.advance(owner, point * PAGE_SIZE)
            if near and common > point:
                near.expect(common)

    def resumable(self, owner: str) -> tuple[list[int], int]:
        """The model's pages and computed length: as they are, or as `adopt_prefix` would leave
        a transcript that has none."""
        if table := self._tables[owner]:
            return table, self.computed[owner]
        find, point = self._cache.pools[owner].find, self._cached(owner, 0)[1]
        return [cast(int, find(self._digest(i))) for i in range(point)], point * PAGE_SIZE

    def shareable(self, model: str, computed: int) -> bytes | None:
        """The digest of the next page at whose end `adopt_prefix` could take over from another."""
        near = self._near.get(self._cache.owners[model])
        index = near.awaited(computed) if near else computed // PAGE_SIZE
        whole = self.scope is not None and index < (self.committed - 1) // PAGE_SIZE
        return self._digest(index) if whole else None

    def room(self, models: Iterable[str]) -> int:
        """The most positions that `reserve` could give all of these models."""
        owners = {self._cache.owners[model] for model in models}
        pages = min(len(self._tables[o]) + self._cache.pools[o].available for o in owners)
        for owner in owners & self._near.keys():
            pages = self._near[owner].room(pages)
        return PAGE_SIZE * pages

    def promise(self, model: str) -> bool:
        """Sets aside the model's near pages, which `reserve` does too."""
        near = self._near.get(model)
        return not near or near.promise(self.pages_needed)

    def reserve(self, models: Iterable[str], length: int) -> bool:
        """Takes the pages for `length` positions of these models: all of them, or none."""
        owners = {self._cache.owners[model] for model in models}
        if length > self.room(owners):
            return False
        for owner in owners:
            pages, table = -(-length // PAGE_SIZE), self._tables[owner]
            table += (self._cache.pools[owner].take() for _ in range(pages - len(table)))
            if near := self._near.get(owner):
                near.promise(pages)
        return True

    def farthest(self, model: str) -> int:
        """Where the model's next pass should end, at the latest."""
        if reading := self.reading(model):  # Each guess waits for the one before.
            return max(reading.known, self.computed[model]) + 1
        near = self._near.get(model)
        return near.farthest(self._final(self.computed[model])) if near else len(self.tokens)

    def span(self, model: str, end: int, wanted: int) -> Span:
        """The rows that bring a model up to `end`. Their pages must be reserved."""
        owner, start = self._cache.owners[model], self.computed[model]
        assert start < end <= len(self.tokens) and wanted <= end - start
        writes = model not in self._cache.heads
        assert start >= self.computed[owner] * writes, "a drafter would overwrite the target's KV"
        table, positions = self._tables[owner], list(range(start, end))
        slots = [table[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
        final = self._final(end) if model == owner else None
        near = self._near[owner].prepare(end, final) if owner in self._near else None
        tokens, reading = self.tokens[start:end], self.reading(model)
        return Span(tokens, positions, slots, table, wanted, near=near, reading=reading)

    def reading(self, model: str) -> Reading | None:
        """Where the model finds its hidden states, if it is a head."""
        if not (writers := self._cache.heads.get(model)):
            return None
        return Reading(self._tables[writers[-1]], max(self.computed[each] for each in writers))

    def text(self, model: str) -> list[int]:
        """The latest tokens, as the model has them."""
        return self.tokens[-_LATEST:]

    def token_ends(self, model: str, end: int, wanted: int) -> list[int]:
        """Of that span's wanted rows, those that end one of the transcript's tokens."""
        return list(range(wanted))

    def branch_out(self, model: str, branches: list[Branch]) -> list[Branch]:
        """Lends a page to each path while there are any, until the next call or the step's end.

        Returns the branches that fit those pages, path by path.
        """
        self._prune()
        owner = self._cache.owners[model]
        pool, near = self._cache.pools[owner], self._near.get(owner)
        for root in [branch for branch in branches if not branch.stem][: pool.available]:
            if not near or near.lend(root, root.position, len(self.tokens)):
                self._branches[root] = owner, pool.take()
        lent = [branch for branch in branches if branch.root in self._branches]
        fitting = (branch for branch in lent if len(branch.stem) <= branch.position % PAGE_SIZE)
        return sorted(fitting, key=lambda branch: (branch.root, branch.position))

    def branch_spans(self, branches: Iterable[Branch]) -> list[Span]:
        """One for each path. They must follow the transcript's own span in the batch."""
        spans = []
        for root, rows in groupby(branches, lambda branch: branch.root):
            (owner, page), index = self._branches[root], root.position // PAGE_SIZE
            tokens, table = [row.token for row in rows], self._tables[owner]
            positions = list(range(root.position, root.position + len(tokens)))
            slots = [page * PAGE_SIZE + position % PAGE_SIZE for position in positions]
            near = self._near[owner].branch(root, root.position) if owner in self._near else None
            pages, fork = [*table[:index], page], table[index]
            spans.append(Span(tokens, positions, slots, pages, len(tokens), fork, near=near))
        return spans

    def follow(self, model: str, branch: Branch) -> None:
        """The last tokens are the branch's, so its page takes the place of the transcript's own."""
        root = branch.root
        assert self.tokens[root.position :] == [*branch.stem, branch.token]
        (owner, page), index = self._branches[root], root.position // PAGE_SIZE
        if model != owner:  # It may have copied only some of the owner's layers.
            return
        self._branches[root] = owner, self._tables[owner][index]
        self._tables[owner][index] = page
        if near := self._near.get(owner):
            near.follow(root, root.position)
        self.advance(model, len(self.tokens))

    def advance(self, model: str, end: int) -> None:
        """Records a pass. The drafters that read this model's KV move with it."""
        for head in (head for head, writers in self._cache.heads.items() if model in writers):
            # Its rows that took guesses are computed again, from the states that this pass left.
            true = min(self.computed[head], max(self.computed[model] + 1, self.committed))
            self.computed[head] = true if head in self._tables else end
        for other, owner in self._cache.owners.items():
            if model in (other, owner):
                self.computed[other] = end
        if near := self._near.get(model):
            near.passed(self._final(end))

    def release(self) -> None:
        """Gives back every page. The committed tokens stay, and can be computed again."""
        del self.tokens[self.committed :]
        self._forget(0)
        self._trim(0)
        self._published = dict.fromkeys(self._published, 0)

    def _trim(self, pages: int) -> None:
        """Gives back the pages of branches, and each model's beyond this many."""
        self._prune()
        for owner, table in self._tables.items():
            # The end first, so that the start of a prefix is the last to be evicted.
            while len(table) > pages:
                self._cache.pools[owner].release(table.pop())
        for near in self._near.values():
            near.trim(pages)

    def _prune(self) -> None:
        while self._branches:
            root, (owner, page) = self._branches.popitem()
            self._cache.pools[owner].release(page)
            if near := self._near.get(owner):
                near.take_back(root)

    def _cached(self, owner: str, done: int) -> tuple[int, int]:
        """Going on from `done` pages: how many the cache has, and after how many of those the
        model can resume."""
        find, common = self._cache.pools[owner].find, done
        most = (self.committed - 1) // PAGE_SIZE * (self.scope is not None)
        while common < most and find(self._digest(common)) is not None:
            common += 1
        near = self._near.get(owner)
        return common, near.resume_point(done, common) if near and common > done else common

    def _final(self, computed: int) -> int:
        """No rollback goes below this: `restart_step` undoes the last committed token's row."""
        return min(computed, self.committed - 1)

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

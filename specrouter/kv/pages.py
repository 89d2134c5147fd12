"""Which of a model's KV pages are in use, and which hold a prefix worth keeping."""

from collections import OrderedDict


class PagePool:
    """A page is free, held by transcripts, or cached: held by none, but found by its digest."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that memory already committed is used again before any more is touched.
        self._free = list(reversed(range(size)))
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # The longest unused first.
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def take(self) -> int:
        """A page to write to. One must be available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def share(self, digest: bytes) -> int:
        """The published page with this digest, now held once more."""
        page = self._by_digest[digest]
        self._cached.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a page that will never be written again."""
        if digest not in self._by_digest:
            self._by_digest[digest] = page
            self._digests[page] = digest

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if page in self._digests:
                self._cached[page] = None
            else:
                self._free.append(page)

    def is_whole(self) -> bool:
        """Whether every page is in exactly one state."""
        return sorted([*self._free, *self._holders, *self._cached]) == list(range(self.size))

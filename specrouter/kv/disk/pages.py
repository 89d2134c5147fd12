"""A pool of pages whose prefix cache goes on to the disk."""

import hashlib
from collections.abc import Sequence
from functools import partial

from specrouter.kv.disk.folder import Folder
from specrouter.kv.disk.writer import Writer
from specrouter.kv.pages import PagePool
from specrouter.models.executor import PageMemory


class DiskPagePool(PagePool):
    """A page is saved when it is published, and counts as used whenever it is released.

    A request releases its last page first. So the start of a prefix leaves the disk last.
    """

    def __init__(
        self, size: int, memories: Sequence[PageMemory], label: str, folder: Folder, writer: Writer
    ) -> None:
        """A page has a part in each of the `memories`. The `label` names all that its bits depend
        on, besides its digest."""
        super().__init__(size)
        self._memories = memories
        self._label = label.encode()
        self._folder = folder
        self._writer = writer
        self._names: dict[int, str] = {}  # On disk, of each published page.

    def take(self) -> int:
        page = super().take()
        if name := self._names.pop(page, None):
            self._writer.evict(name)
        return page

    def publish(self, page: int, digest: bytes) -> None:
        if self.find(digest) is None:
            super().publish(page, digest)
            self._names[page] = self._name(digest)
            self._save(page, is_new=True)

    def release(self, page: int) -> None:
        super().release(page)
        if page in self._names:
            self._save(page, is_new=False)

    def has(self, digest: bytes) -> bool:
        """In memory or, unchecked, on disk."""
        return self.find(digest) is not None or self._folder.has(self._name(digest))

    def prefetch(self, digest: bytes) -> None:
        if self.find(digest) is None:
            self._folder.prefetch(self._name(digest))

    def load(self, page: int, digest: bytes) -> bool:
        """Fills and publishes a page that only the caller holds, if the disk has a sound entry."""
        sizes = [memory.page_bytes for memory in self._memories]
        if (data := self._folder.read(self._name(digest), sum(sizes))) is None:
            return False
        for memory, size in zip(self._memories, sizes, strict=True):
            memory.write(page, data[:size])
            data = data[size:]
        self.publish(page, digest)
        return True

    def _save(self, page: int, is_new: bool) -> None:
        self._writer.save(self._names[page], partial(self._read, page), is_new)

    def _read(self, page: int) -> list[bytes]:
        return [memory.read(page) for memory in self._memories]

    def _name(self, digest: bytes) -> str:
        return hashlib.sha256(self._label + digest).hexdigest()

"""Saves published pages from a thread of its own, so that evicting one rarely has work to do."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from specrouter.kv.disk.folder import Folder

log = logging.getLogger(__name__)

# Limits for a disk that falls behind. What is beyond them is not saved.
_MOST_COPIED = 64 << 20  # Bytes of pages that were evicted before their turn.
_MOST_WAITING = 1 << 16
_CLOSING_S = 30


@dataclass
class _Save:
    read: Callable[[], list[bytes]]
    is_new: bool  # Otherwise the disk is likely to have it, and only its use is to be recorded.
    evicted: bool = False
    copy: list[bytes] | None = None


class Writer:
    """The engine's thread never waits for the disk here, except in `close`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        self._waiting: OrderedDict[str, _Save] = OrderedDict()  # The first may be under way.
        self._copied = 0
        self._closing = False
        self._reported: set[int | None] = set()
        self._thread = threading.Thread(target=self._run, name="specrouter-disk", daemon=True)
        self._thread.start()

    def save(self, name: str, read: Callable[[], list[bytes]], is_new: bool) -> None:
        """Makes this the latest entry. `read` must give its data until `evict` is called."""
        with self._changed:
            earlier = self._waiting.get(name)
            if earlier or len(self._waiting) < _MOST_WAITING:
                if earlier and earlier.evicted and not earlier.copy:
                    earlier = None
                self._waiting[name] = earlier or _Save(read, is_new)
                self._waiting.move_to_end(name)
                self._changed.notify_all()

    def evict(self, name: str) -> None:
        """The page is about to be written over."""
        with self._changed:
            if (save := self._waiting.get(name)) and not save.evicted:
                if save.is_new and self._copied < _MOST_COPIED:
                    save.copy = save.read()
                    self._copied += sum(map(len, save.copy))
                save.evicted = True

    def close(self) -> None:
        """Saves what is waiting."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(_CLOSING_S)
        with self._changed:
            if self._waiting:
                log.warning("The disk cache was too slow to save %d pages", len(self._waiting))
                self._waiting.clear()

    def _run(self) -> None:
        self._attempt(self._folder.trim)
        while first := self._first():
            name, save = first
            self._attempt(partial(self._write, name, save))
            with self._changed:
                save.is_new = False
                # One that was used again meanwhile has moved back, and gets another turn.
                if next(iter(self._waiting.values()), None) is save:
                    del self._waiting[name]
                    self._copied -= sum(map(len, save.copy or ()))

    def _first(self) -> tuple[str, _Save] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing)
            return next(iter(self._waiting.items()), None)

    def _write(self, name: str, save: _Save) -> None:
        if not self._folder.touch(name):
            parts = None if save.evicted else save.read()
            # Asked again, since a pass may have written to the page while it was read.
            if parts := save.copy if save.evicted else parts:
                self._folder.write(name, parts)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            if error.errno not in self._reported:
                self._reported.add(error.errno)
                log.warning("Pages are not saved in %s: %s", self._folder.path, error.strerror)

"""Loads models as requests ask for them, and unloads them. It lives on the server's event loop."""

import asyncio
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from specrouter.backends.sharing import MakeRoom
from specrouter.catalogue.collecting import freezing_imports, give_back
from specrouter.catalogue.entry import Entry
from specrouter.catalogue.eviction import Resident, next_to_go
from specrouter.errors import BusyError, EngineError, SpecRouterError, first_line

log = logging.getLogger(__name__)


class Loaded(Protocol):
    def stop(self, reason: EngineError) -> None:
        """Fails its requests."""

    def close(self) -> Sequence[object]:
        """Returns the objects that hold its memory."""


T = TypeVar("T", bound=Loaded)
R = TypeVar("R")


@dataclass(frozen=True)
class Limits:
    max_loaded: int | None = None  # Of pools that generate.
    keep_alive_s: float = math.inf
    max_waiting: int = 256  # Requests that wait for one model to load.


@dataclass(eq=False)
class _Slot(Generic[T]):
    entry: Entry
    keep_alive_s: float
    loaded: T | None = None
    is_loading: bool = False
    running: set["asyncio.Future[T]"] = field(default_factory=set)
    waiting: set["asyncio.Future[T]"] = field(default_factory=set)
    # Loads that need its memory. Until they have it, it neither takes a request nor loads again.
    makes_way_for: int = 0
    last_used: float = 0.0
    expiry: asyncio.TimerHandle | None = None


class _Unwanted(Exception):
    """Everyone who asked for a model has left."""


class Catalogue(Generic[T]):
    def __init__(
        self, entries: Sequence[Entry], load: Callable[[Entry, MakeRoom], T], limits: Limits
    ) -> None:
        """`load` runs on a thread of its own. It calls its second argument once it knows that the
        model can be read, and before it takes the memory."""
        self.entries = entries
        self._load = load
        self._limits = limits
        self._slots = {entry: _Slot[T](entry, limits.keep_alive_s) for entry in entries}
        self._is_fixed = False
        self._stopped: EngineError | None = None
        self._moving = asyncio.Lock()  # One load or unload at a time, so free memory can be read.
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def fixed(cls, entry: Entry, loaded: T) -> "Catalogue[T]":
        """Of one model, which is never unloaded."""
        catalogue = cls([entry], lambda *_: loaded, Limits())
        catalogue._slots[entry].loaded, catalogue._is_fixed = loaded, True
        return catalogue

    @property
    def loaded(self) -> dict[Entry, T]:
        """For a look that neither loads a model nor counts as a use of it."""
        return {entry: slot.loaded for entry, slot in self._slots.items() if slot.loaded}

    @property
    def is_loading(self) -> bool:
        return any(slot.is_loading for slot in self._slots.values())

    def state(self, entry: Entry) -> str:
        slot = self._slots[entry]
        return "loaded" if slot.loaded else "loading" if slot.is_loading else "unloaded"

    def requests(self, entry: Entry) -> int:
        return len(self._slots[entry].running) + len(self._slots[entry].waiting)

    def seconds_left(self, entry: Entry) -> float:
        """Until a loaded model is unloaded, if no request comes."""
        slot = self._slots[entry]
        idle = 0 if slot.running else time.monotonic() - slot.last_used
        return max(0, slot.keep_alive_s - idle)

    @contextmanager
    def hold(
        self, entry: Entry, keep_alive_s: float | None = None
    ) -> Iterator["asyncio.Future[T]"]:
        """The model, now or once it has loaded. It stays loaded until the block ends."""
        slot = self._slots[entry]
        if self._stopped:
            raise EngineError(str(self._stopped))
        # An engine bounds its own queue, and an embedder has none.
        queued = len(slot.waiting) if entry.task == "generate" else self.requests(entry)
        if queued >= self._limits.max_waiting:
            raise BusyError(f"too many requests are waiting for {entry.name}; try again shortly")
        ticket: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        slot.waiting.add(ticket)
        self._settle(slot)
        try:
            yield ticket
        finally:
            slot.waiting.discard(ticket)
            slot.running.discard(ticket)
            slot.last_used = time.monotonic()
            self.keep(entry, keep_alive_s)

    def keep(self, entry: Entry, seconds: float | None) -> None:
        """Sets how long a model may be idle, until it is next unloaded. None changes nothing."""
        slot = self._slots[entry]
        if seconds is not None and slot.loaded and not self._is_fixed:
            slot.keep_alive_s = seconds
        self._settle(slot)

    def stop(self, reason: EngineError) -> None:
        self._stopped = reason
        for slot in self._slots.values():
            self._refuse(slot, str(reason))
            if slot.loaded:
                slot.loaded.stop(reason)

    def close(self) -> None:
        """Once the event loop has ended."""
        for loaded in self.loaded.values():
            loaded.close()

    def _settle(self, slot: _Slot[T]) -> None:
        """Does whatever the slot's state now calls for."""
        if slot.expiry:
            slot.expiry.cancel()
        if slot.loaded and not slot.makes_way_for:
            for ticket in (ticket for ticket in slot.waiting if not ticket.done()):
                ticket.set_result(slot.loaded)
                slot.running.add(ticket)
            slot.waiting.clear()
        if slot.waiting and not (slot.loaded or slot.is_loading or slot.makes_way_for):
            slot.is_loading = True
            self._start(self._bring_in(slot))
        if slot.loaded and not slot.running and slot.keep_alive_s < math.inf:
            slot.expiry = asyncio.get_running_loop().call_later(
                self.seconds_left(slot.entry), lambda: self._start(self._expire(slot))
            )
        self._changed.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _refuse(self, slot: _Slot[T], message: str) -> None:
        for ticket in (ticket for ticket in slot.waiting if not ticket.done()):
            ticket.set_exception(EngineError(message))
            ticket.exception()  # Or asyncio logs it, if the request has ended in the meantime.
        slot.waiting.clear()

    async def _bring_in(self, slot: _Slot[T]) -> None:
        loop, name = asyncio.get_running_loop(), slot.entry.name

        def make_room(is_short: Callable[[], bool]) -> None:
            asyncio.run_coroutine_threadsafe(self._make_room(slot, is_short), loop).result()

        def load() -> T | str | None:
            """An error is returned as text, since its traceback holds what was loaded so far."""
            try:
                with freezing_imports():
                    return self._load(slot.entry, make_room)
            except _Unwanted:
                return None
            except BaseException as error:  # A panic in a tokenizer is no Exception.
                foreseen = isinstance(error, SpecRouterError | MemoryError)
                cause = "not enough memory" if isinstance(error, MemoryError) else first_line(error)
                log.error("Cannot load %s: %s", name, cause, exc_info=not foreseen)
                return cause

        await self._moving.acquire()
        began = time.monotonic()
        result = await _in_thread(load) if slot.waiting else None
        if isinstance(result, str):
            self._refuse(slot, f"cannot load {name}: {result}")
            await _in_thread(partial(give_back, ()))
        elif result:
            log.info("Loaded %s in %.1f s", name, time.monotonic() - began)
            slot.loaded, slot.last_used = result, time.monotonic()
        slot.is_loading = False
        self._settle(slot)
        self._moving.release()  # Not after a cancellation: the thread may still be loading.

    async def _make_room(self, newcomer: _Slot[T], is_short: Callable[[], bool]) -> None:
        most = self._limits.max_loaded if newcomer.entry.task == "generate" else None
        making_way: list[_Slot[T]] = []
        try:
            while newcomer.waiting:
                slots = {s.entry.name: s for s in self._slots.values() if s.loaded}
                residents = [
                    Resident(name, s.entry.task == "generate", len(s.running), s.last_used)
                    for name, s in slots.items()
                ]
                going = next_to_go(residents, most and most - 1, is_short())
                if not going:
                    return
                slot = slots[going.name]
                # One busy model is waited for at a time, so that the others go on serving.
                is_next = not (going.requests and any(each.running for each in making_way))
                if is_next and slot not in making_way:
                    making_way.append(slot)
                    slot.makes_way_for += 1
                if going.requests:
                    await self._next_change()
                else:
                    await self._unload(slot, f"{newcomer.entry.name} needs its place")
            raise _Unwanted
        finally:
            for slot in making_way:
                slot.makes_way_for -= 1
                self._settle(slot)

    async def _next_change(self) -> None:
        """Other models may load meanwhile."""
        self._changed.clear()
        self._moving.release()
        await self._changed.wait()
        await self._moving.acquire()

    async def _expire(self, slot: _Slot[T]) -> None:
        async with self._moving:
            if slot.loaded and not slot.running and not self.seconds_left(slot.entry):
                await self._unload(slot, "it is idle")
            else:
                self._settle(slot)

    async def _unload(self, slot: _Slot[T], why: str) -> None:
        log.info("Unloading %s: %s", slot.entry.name, why)
        last_reference = [slot.loaded]
        slot.loaded, slot.keep_alive_s = None, self._limits.keep_alive_s
        self._settle(slot)

        def close() -> None:
            give_back(list(map(weakref.ref, last_reference.pop().close())))  # type: ignore[union-attr]

        await _in_thread(close)


async def _in_thread(work: Callable[[], R]) -> R:
    """Not in the loop's own threads: those are few, and the process could not end before them."""
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()  # So that it cannot be cancelled.

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="specrouter-loader", daemon=True).start()
    return await asyncio.wrap_future(future)

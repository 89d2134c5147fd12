"""What the models of one server share: threads, identical weights, and the machine's memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import psutil

from specrouter.errors import SetupError
from specrouter.models.time_sharing import TimeSharing

Sizes = Mapping[str, float]  # Bytes, by device.
# Unloads other models for as long as its argument says that memory is short. It may block.
MakeRoom = Callable[[Callable[[], bool]], None]


class Shared:
    """Models are loaded with it one at a time. A pool that is alone has one of its own."""

    def __init__(self) -> None:
        self.time_sharing = TimeSharing()
        self.cpu: Any = None  # The native threads, and the name of their instruction set.
        self.weights: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self.profiles: dict[str, Any] = {}  # What routing has learnt outlasts a pool's unloading.
        self._reserved: WeakKeyDictionary[object, Sizes] = WeakKeyDictionary()
        self._resident_at_start = _resident()

    def reserve(self, owner: object, sizes: Sizes) -> None:
        """The most that a loaded model will take, for as long as `owner` exists."""
        self._reserved[owner] = sizes

    def unreserved(self, free: Mapping[str, int]) -> dict[str, int]:
        """A CPU's KV cache takes its memory only as it fills, so the system calls that free."""
        untouched = self._held["cpu"] - max(0, _resident() - self._resident_at_start)
        return {**free, "cpu": max(0, free["cpu"] - int(max(0, untouched)))}

    def clear_space(
        self,
        least: float,
        wished: float,
        free: Callable[[], Mapping[str, int]],
        make_room: MakeRoom,
    ) -> None:
        """On the GPUs, if they could hold the model. Nothing goes for one that can never fit."""
        now, held = self.unreserved(free()), self._held
        for devices in ([device for device in now if device != "cpu"], ["cpu"]):
            if devices and least <= (most := _total(now, devices) + _total(held, devices)):
                break
        else:
            raise SetupError(
                f"not enough memory: it needs over {least / 1e9:.1f} GB, but at most "
                f"{most / 1e9:.1f} GB can be freed; choose a smaller model or a smaller type"
            )
        make_room(lambda: _total(self.unreserved(free()), devices) < wished)

    @property
    def _held(self) -> Counter[str]:
        held = Counter[str]()
        for sizes in list(self._reserved.values()):
            held.update(sizes)
        return held


def _total(sizes: Sizes, devices: Iterable[str]) -> float:
    return sum(sizes.get(device, 0) for device in devices)


def _resident() -> int:
    """Without mapped files, which the system counts as free."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))

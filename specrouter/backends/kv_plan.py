"""Divides the memory that a pool's weights leave among its models' KV."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from specrouter.errors import SetupError
from specrouter.models.bound import Bound
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.placement import Placement

_USUAL_CPU_MEMORY = 4 << 30  # The prefix cache fills all that it is given.
_USUAL_CONTEXTS = 64  # Twice the usual --max-running, so that half can be cached prefixes.
_USUAL_SEATS = 8  # With one whole context, on a CPU that has the memory.
_FEWEST_PAGES = 4  # With fewer, hardly a chat template fits.


class KvPlan(NamedTuple):
    pages: int
    bounds: dict[str, Bound]  # Any other model has as many near pages as others.

    def capacity(self, model: str) -> Capacity:
        bound = self.bounds.get(model)
        return Capacity(self.pages, *((bound.pages, bound.states) if bound else (self.pages, 0)))


@dataclass
class KvPlanner:
    owners: list[Placement]
    room: Mapping[str, float]  # By device: what the weights leave,
    free: Mapping[str, int]  # and what there was before them.
    context: int
    memory: int | None  # For all models together, if the user gave it.
    fixed: bool  # Whether the pages must hold the whole context.

    def plan(self) -> KvPlan:
        """Windows keep all their positions if a request's would be no fewer, or would not fit."""
        bounds = {p.spec.name: bound for p in self.owners if (bound := p.bound)}
        needed = {name: bound for name, bound in bounds.items() if not bound.window}
        useful = {name: bound for name, bound in bounds.items() if bound.quota < self._whole}
        try:
            return self._with(needed | useful)
        except SetupError:
            if useful.keys() <= needed.keys() or self.fixed:
                raise
            return self._with(needed)

    @property
    def _whole(self) -> int:
        return -(-self.context // PAGE_SIZE)

    def _with(self, bounds: dict[str, Bound]) -> KvPlan:
        def planned(pages: int, seats: int) -> KvPlan:
            return KvPlan(pages, {name: replace(b, seats=seats) for name, b in bounds.items()})

        least = self._whole if self.fixed else min(self._whole, _FEWEST_PAGES)
        devices = dict.fromkeys(device for p in self.owners for device in p.shares)
        sizes = {d: (self._bytes(planned(1, 0), d), self._bytes(planned(0, 1), d)) for d in devices}
        if self.memory:
            page, seat = (round(sum(each)) for each in zip(*sizes.values(), strict=True))
            if self.memory < (needed := least * page + seat):
                raise SetupError(
                    f"--kv-memory is too small for {min(self.context, least * PAGE_SIZE)} tokens; "
                    f"raise it to {-(-needed // 2**20)}MiB"
                )
            plan = smallest = planned(*self._divide(self.memory, page, seat, least))
        else:
            counts = [self._usual(device, *sizes[device], least) for device in devices]
            plan, smallest = (
                planned(min(c[0] for c in counts), min(c[1] for c in counts)),
                planned(least, 1),
            )
        for device in devices:
            room, free = self.room[device], self.free[device]
            if (kv := self._bytes(smallest, device)) > room:
                raise SetupError(
                    f"not enough memory: on {device} the pool needs {(free - room) / 1e9:.1f} GB "
                    f"and its KV cache {kv / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free; "
                    "choose a smaller pool, or lower --kv-memory or --max-model-len"
                    + "".join(f"; {p.spec.name} is {p}" for p in self.owners if "widened" in str(p))
                )
        return plan

    def _usual(self, device: str, page: float, seat: float, least: int) -> tuple[int, int]:
        if device.startswith("cuda"):
            memory = 0.9 * self.room[device]
        else:  # The rest of the machine lives in this memory too.
            wished = max(_USUAL_CPU_MEMORY, self._whole * page + _USUAL_SEATS * seat)
            memory = min(wished, self.room[device] / 2)
        pages, seats = self._divide(memory, page, seat, least)
        return max(least, min(pages, _USUAL_CONTEXTS * self._whole)), seats

    def _divide(self, memory: float, page: float, seat: float, least: int) -> tuple[int, int]:
        """Pages and seats. Each gets about half, but a whole context comes before many seats."""
        wanted = self._whole * page if self._whole * page + _USUAL_SEATS * seat <= memory else 0
        for_pages = max(least * page, wanted, memory / 2 if page else 0)
        seats = (
            max(1, min(_USUAL_CONTEXTS, int((memory - for_pages) // seat)))
            if seat
            else _USUAL_CONTEXTS
        )
        pages = int((memory - seats * seat) // page) if page else _USUAL_CONTEXTS * self._whole
        return pages, seats

    def _bytes(self, plan: KvPlan, device: str) -> float:
        return sum(
            p.memory_bytes(plan.capacity(p.spec.name)) * p.shares.get(device, 0)
            for p in self.owners
        )

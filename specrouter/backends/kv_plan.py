"""Divides the memory that a pool's weights leave among its models' KV."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from specrouter.errors import SetupError
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.local_limits import LocalLimits
from specrouter.models.placement import Placement

_USUAL_CPU_MEMORY = 4 << 30  # The prefix cache fills all that it is given.
_USUAL_CONTEXTS = 64  # Twice the usual --max-running, so that half can be cached prefixes.
_USUAL_REQUESTS = 8  # With one whole context, on a CPU that has the memory.
_FEWEST_PAGES = 4  # With fewer, hardly a chat template fits.


class KvPlan(NamedTuple):
    pages: int
    local_limits: dict[str, LocalLimits]  # Any other model has as many local pages as others.

    def capacity(self, model: str) -> Capacity:
        limits = self.local_limits.get(model)
        return Capacity(self.pages, *((limits.pages, limits.states) if limits else (self.pages, 0)))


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
        local_limits = {p.spec.name: limits for p in self.owners if (limits := p.limits)}
        needed = {name: limits for name, limits in local_limits.items() if not limits.window}
        useful = {
            name: limits for name, limits in local_limits.items() if limits.quota < self._whole
        }
        try:
            return self._with(needed | useful)
        except SetupError:
            if useful.keys() <= needed.keys() or self.fixed:
                raise
            return self._with(needed)

    @property
    def _whole(self) -> int:
        return -(-self.context // PAGE_SIZE)

    def _with(self, local_limits: dict[str, LocalLimits]) -> KvPlan:
        def planned(pages: int, max_requests: int) -> KvPlan:
            return KvPlan(
                pages,
                {name: replace(b, max_requests=max_requests) for name, b in local_limits.items()},
            )

        least = self._whole if self.fixed else min(self._whole, _FEWEST_PAGES)
        devices = dict.fromkeys(device for p in self.owners for device in p.shares)
        sizes = {d: (self._bytes(planned(1, 0), d), self._bytes(planned(0, 1), d)) for d in devices}
        if self.memory:
            page, per_request = (round(sum(each)) for each in zip(*sizes.values(), strict=True))
            if self.memory < (needed := least * page + per_request):
                raise SetupError(
                    f"--kv-memory is too small for {min(self.context, least * PAGE_SIZE)} tokens; "
                    f"raise it to {-(-needed // 2**20)}MiB"
                )
            plan = smallest = planned(*self._divide(self.memory, page, per_request, least))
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

    def _usual(self, device: str, page: float, per_request: float, least: int) -> tuple[int, int]:
        if device.startswith("cuda"):
            memory = 0.9 * self.room[device]
        else:  # The rest of the machine lives in this memory too.
            wished = max(_USUAL_CPU_MEMORY, self._whole * page + _USUAL_REQUESTS * per_request)
            memory = min(wished, self.room[device] / 2)
        pages, max_requests = self._divide(memory, page, per_request, least)
        return max(least, min(pages, _USUAL_CONTEXTS * self._whole)), max_requests

    def _divide(
        self, memory: float, page: float, per_request: float, least: int
    ) -> tuple[int, int]:
        """Pages and requests. Each gets about half, but a whole context comes first."""
        context = self._whole * page
        wanted = context if context + _USUAL_REQUESTS * per_request <= memory else 0
        for_pages = max(least * page, wanted, memory / 2 if page else 0)
        max_requests = (
            max(1, min(_USUAL_CONTEXTS, int((memory - for_pages) // per_request)))
            if per_request
            else _USUAL_CONTEXTS
        )
        pages = (
            int((memory - max_requests * per_request) // page)
            if page
            else _USUAL_CONTEXTS * self._whole
        )
        return pages, max_requests

    def _bytes(self, plan: KvPlan, device: str) -> float:
        return sum(
            p.memory_bytes(plan.capacity(p.spec.name)) * p.shares.get(device, 0)
            for p in self.owners
        )

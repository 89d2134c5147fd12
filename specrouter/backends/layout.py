"""Decides, before any weights load, what runs each model, where, and how much KV it gets."""

import logging
from collections.abc import Container, Mapping
from dataclasses import replace
from importlib.util import find_spec

from specrouter.backends.cards import Card
from specrouter.backends.kv_plan import KvPlan, KvPlanner
from specrouter.backends.native import support as native
from specrouter.backends.native.compacting import compacted
from specrouter.backends.transformers import support as on_torch
from specrouter.backends.triton import support as triton
from specrouter.errors import SetupError
from specrouter.models import machine
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.heads.head import Head
from specrouter.models.placement import QUANTISED_BYTES, HeadPlacement, Placement
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources.source import WIDENABLE, Download, Source

log = logging.getLogger(__name__)

_CPU_WORKING_MEMORY, _GPU_WORKING_MEMORY = 256 << 20, 2 << 30  # Activations, logits and graphs.
# A copy of the target agrees with it on nine tokens in ten. Above this share of its size, that
# gains under a tenth.
_PAYS = 0.7
# A GPU is chosen for a model, and a CPU's weights are all repacked, only if this much KV fits too.
_USEFUL_TOKENS = 4096
_LEAST_TOKENS = 512
# What each back end makes of a quantisation. torchao has no int6, and its quantised products do not
# make a small drafter faster. On a GPU, int6 takes as many instructions to unpack as int8.
_INSTEAD = {
    "native": {"auto": "int6"},
    "triton": {"auto": "int8"},
    "torch": {"auto": "none", "int6": "int8"},
}


class Layout:
    """`free` is the free bytes of the CPU and of each accelerator."""

    def __init__(
        self,
        pool: PoolSpec,
        sources: Mapping[str, Source],
        free: Mapping[str, int],
        backend: str = "auto",
        failed_checks: Mapping[tuple[str, str], str] | None = None,
        hub_kernels: bool = False,
        cards: Mapping[str, Card] | None = None,
        kv_dtype: str = "auto",
    ) -> None:
        self._free = free
        self._room = {device: float(size - _working(device)) for device, size in free.items()}
        self._gpus = [device for device in free if device != "cpu"]
        self._sources = sources
        self._backend = backend
        self._hub_kernels = hub_kernels
        self._failed_checks = failed_checks or {}  # Why a model failed its check on a back end.
        self._cards = cards or {}
        self._kv_dtype = kv_dtype

        native.warn_if_missing()
        target = self._place(pool.target)
        if target.kv_dtype != kv_dtype:
            raise SetupError(
                f"--kv-dtype {kv_dtype} needs the native back end, but {target.spec.name} runs on "
                f"{target.spec.backend}; leave it out, or use --backend native"
            )
        drafters: list[Placement] = []
        for spec in pool.drafters:
            if spec.from_target:
                drafter = self._derive(spec, target)
            elif isinstance(head := sources[spec.model], Head):
                drafter = self._attach(spec, head, target)
            else:
                drafter = self._place(spec, target_devices=target.shares)
            drafters += filter(None, [drafter])
        # Cheapest first, and the target last. A head verifies nothing, so it is below any model.
        drafters.sort(key=lambda p: (not isinstance(p, HeadPlacement), p.read_bytes))
        self.placements = [*drafters, target]

    def plan_kv(self, context: int, memory: int | None, fixed: bool) -> KvPlan:
        """With `fixed`, the pages must hold the whole context."""
        self._make_room(context, memory, fixed)
        owners = [p for p in self.placements if not p.spec.from_target]
        return KvPlanner(owners, self._room, self._free, context, memory, fixed).plan()

    def _make_room(self, context: int, memory: int | None, fixed: bool) -> None:
        """Keeps some of a GGUF target in the file's own blocks, if the KV would not fit."""
        target = self.placements[-1]
        if target.spec.backend != "native" or not target.source.in_blocks:
            return
        owners = [p for p in self.placements if not p.spec.from_target and "cpu" in p.shares]

        def short(tokens: int, times: int) -> float:
            kv = memory or times * sum(_kv_bytes(p, tokens) for p in owners)
            return kv - self._room["cpu"]

        # Unless it is told more, the KV takes only half of the memory that the weights leave.
        needed = short(context, 1) if fixed else short(min(context, _LEAST_TOKENS), 2)
        wished = needed if fixed else short(min(context, _USEFUL_TOKENS), 2)
        if wished > 0:
            self.placements[-1] = compacted(target, wished, needed)
            self._room["cpu"] += target.held_bytes - self.placements[-1].held_bytes

    def _place(self, spec: ModelSpec, target_devices: Container[str] = ()) -> Placement:
        source = self._sources[spec.model]
        if (source.quantised or source.in_blocks) and spec.quantization not in ("none", "auto"):
            raise SetupError(f"{spec.model} is already quantised; leave its quantization out")
        wanted = spec.backend if spec.backend != "auto" else self._backend
        if spec.device != "auto":
            devices = [self._known(device) for device in spec.device.split(",")]
        elif wanted == "native":
            devices = ["cpu"]
        else:
            devices = self._choose_devices(spec, wanted, target_devices)

        why_not = self._obstacle(spec, preferred := _own_backend(wanted, devices), devices)
        if wanted == preferred and why_not:
            how = "natively" if preferred == "native" else "on Triton"
            raise SetupError(f"{spec.name} cannot run {how}: {why_not}; use the torch back end")
        if wanted == "auto" and why_not:
            slower = ", several times slower on a CPU" * (devices == ["cpu"])
            log.info("%s runs on torch%s: %s", spec.name, slower, why_not)
        chosen = self._on(spec, wanted, devices)
        # A drafter that the kernels failed must not stop the start.
        if (
            _lacks_torchao(chosen)
            and target_devices
            and (spec.name, "triton") in self._failed_checks
        ):
            return self._place(replace(spec, quantization="none"), target_devices)
        if _lacks_torchao(chosen):
            raise SetupError(f"quantising {spec.name} on torch needs torchao; pip install torchao")
        rooms = {device: max(self._room[device], 1) for device in devices}
        return self._take(chosen, {d: room / sum(rooms.values()) for d, room in rooms.items()})

    def _on(self, spec: ModelSpec, wanted: str, devices: list[str]) -> Placement:
        """How the model would run there."""
        source, preferred = self._sources[spec.model], _own_backend(wanted, devices)
        needs_torch = wanted == "torch" or self._obstacle(spec, preferred, devices)
        backend = "torch" if needs_torch else preferred
        lacking = not all(self._cards.get(device, Card()).bfloat16 for device in devices)
        if lacking and spec.dtype == "auto" and source.dtype == "bfloat16":
            overflows = source.architecture.family.startswith("gemma")
            spec = replace(spec, dtype="float32" if overflows else "float16")
        widened = backend == "torch" and self._is_widened(source, devices)
        return replace(_decided(spec, source, backend), widened=widened)

    def _obstacle(self, spec: ModelSpec, backend: str, devices: list[str]) -> str | None:
        """Why one of our own back ends cannot run the model there, if it cannot."""
        source = self._sources[spec.model]
        if backend == "native":
            why_not = (
                native.obstacle(source, spec.dtype)
                if devices == ["cpu"]
                else f"it is on {spec.device}"
            )
        elif devices[1:]:
            why_not = "it is spread over several devices"
        else:
            why_not = self._cards.get(devices[0], Card()).obstacle or triton.obstacle(source)
        return why_not or self._failed_checks.get((spec.name, backend))

    def _is_widened(self, source: Source, devices: list[str]) -> bool:
        if source.quantised not in WIDENABLE:
            return False
        least = (7, 5) if source.quantised == "mxfp4" else (8, 9)
        able = devices and all(machine.capability(device) >= least for device in devices)
        return not (able and self._hub_kernels and find_spec("kernels"))

    def _choose_devices(
        self, spec: ModelSpec, wanted: str, target_devices: Container[str]
    ) -> list[str]:
        """One GPU, the target's if it has room; else all of them for a target; else the CPU."""

        def need(devices: list[str]) -> float:
            placement = self._on(spec, wanted, devices)
            return placement.held_bytes + _kv_bytes(placement, _USEFUL_TOKENS)

        # On a Mac's GPU there is only torch, which is not bit-identical and widens GGUF's blocks.
        if (
            self._gpus == ["mps"]
            and wanted == "auto"
            and not self._obstacle(spec, "native", ["cpu"])
        ):
            return ["cpu"]
        mixers = self._sources[spec.model].architecture.mixers.values()
        if self._gpus and (why_not := on_torch.obstacle(mixers)):  # Triton has no other mixers.
            log.warning("%s runs on the CPU: on a GPU, %s", spec.name, why_not)
            return ["cpu"]
        if fitting := [gpu for gpu in self._gpus if self._room[gpu] >= need([gpu])]:
            return [max(fitting, key=lambda gpu: (gpu in target_devices, self._room[gpu]))]
        useful = [gpu for gpu in self._gpus if self._room[gpu] > 0]
        if useful and not target_devices and sum(self._room[gpu] for gpu in useful) >= need(useful):
            return useful
        if self._gpus:
            name, size = spec.name, need(self._gpus[:1]) / 1e9
            log.warning("%s runs on the CPU: no GPU has the %.1f GB that it needs", name, size)
        return ["cpu"]

    def _derive(self, spec: ModelSpec, target: Placement) -> Placement | None:
        """A drafter made from the target lies where the target's KV does."""
        if spec.quantization == "none":
            spec = replace(spec, quantization=target.spec.quantization)
        spec = replace(spec, dtype=target.spec.dtype)
        drafter = _decided(spec, target.source, target.spec.backend)
        if (spec.layers or 0) > target.layers:
            raise SetupError(f"{spec.name} asks for {spec.layers} layers of {target.layers}")
        if not drafter.mixers:
            raise SetupError(f"{spec.name} needs more layers: these do not read earlier tokens")
        if spec.automatic and drafter.read_bytes > _PAYS * target.read_bytes:
            log.info("Leaving out %s: it would be too near the target's size to pay", spec.name)
            return None
        why_not = _torch_obstacle(drafter, target) if target.spec.backend == "torch" else None
        on_device = not why_not and target.spec.backend != "native"
        if on_device and drafter.held_bytes > self._room[target.device] / 2:
            why_not = f"{target.device} has too little memory left"
        if why_not:
            log.warning("Leaving out %s: %s", spec.name, why_not)
            return None
        return self._take(drafter, target.shares)

    def _attach(self, spec: ModelSpec, head: Head, target: Placement) -> Placement | None:
        backend, device = target.spec.backend, next(iter(target.shares))
        if spec.backend not in ("auto", backend) or spec.device not in ("auto", device):
            raise SetupError(
                f"{spec.name} is a head, and runs where its target does; leave its backend and "
                "device out"
            )
        if backend == "triton":
            cause = "heads do not run beside a target on Triton; --backend torch has them"
            log.log(
                logging.INFO if spec.automatic else logging.WARNING,
                "Leaving out %s: %s",
                spec.name,
                cause,
            )
            return None
        quantization = "none" if backend == "torch" else spec.quantization
        spec = replace(spec, dtype=target.spec.dtype, quantization=quantization)
        placement = HeadPlacement(
            _decided(spec, head, backend).spec, head, packed_bits=target.packed_bits
        )
        return self._take(placement, {device: 1.0})

    def _take(self, placement: Placement, shares: Mapping[str, float]) -> Placement:
        for device, share in shares.items():
            self._room[device] -= share * placement.held_bytes
        kv_dtype = self._kv_dtype if placement.spec.backend == "native" else "auto"
        return replace(placement, shares=shares, kv_dtype=kv_dtype)

    def _known(self, device: str) -> str:
        name = {"cuda": "cuda:0", "mps:0": "mps"}.get(device, device)
        if name not in self._free:
            raise SetupError(
                f"there is no device {device!r} here; use {', '.join(self._free)} or auto"
            )
        return name


def _kv_bytes(placement: Placement, tokens: int) -> int:
    """For one request."""
    pages, limits = -(-tokens // PAGE_SIZE), placement.limits
    others = (min(pages, limits.pages), limits.states) if limits else (0, 0)
    return placement.memory_bytes(Capacity(pages, *others))


def _own_backend(wanted: str, devices: list[str]) -> str:
    """The one of ours that would run a model there."""
    if wanted in ("native", "triton"):
        return wanted
    return "native" if devices == ["cpu"] else "triton"


def _torch_obstacle(drafter: Placement, target: Placement) -> str | None:
    """Why a drafter cannot usefully be made from a target that runs on torch."""
    if len(target.shares) > 1 or target.source.quantised:
        return "the target is spread over several devices, or already quantised"
    if target.device == "cpu" and drafter.spec.quantization != "none":
        return "on a CPU, torch runs quantised weights slower than whole ones"
    if drafter.spec.quantization == "int4" and drafter.spec.dtype != "bfloat16":
        return "torch's int4 kernel needs bfloat16"
    if drafter.read_bytes > 0.8 * target.read_bytes:
        return "it would be nearly as large as the target"
    return "it needs torchao (pip install torchao)" if _lacks_torchao(drafter) else None


def _decided(spec: ModelSpec, source: Source, backend: str) -> Placement:
    instead = dict(_INSTEAD[backend])
    # The 135M as int6 agrees as often as it does in Q8_0, to 0.003, and takes a fifth less time.
    rounds_further = backend == "native" and source.types[:1] == ["Q8_0"]
    if source.in_blocks and not (spec.from_target or rounds_further):
        instead["auto"] = "none"
    quantization = instead.get(spec.quantization, spec.quantization)
    dtype = source.dtype if spec.dtype == "auto" else spec.dtype
    spec = replace(spec, backend=backend, quantization=quantization, dtype=dtype)
    packed_bits = {"native": native.packed_bits(), "triton": triton.PACKED_BITS, "torch": {}}
    return Placement(spec, source, packed_bits=packed_bits[backend])


def _lacks_torchao(placement: Placement) -> bool:
    spec = placement.spec
    return spec.backend == "torch" and spec.quantization != "none" and not find_spec("torchao")


def _working(device: str) -> int:
    return _CPU_WORKING_MEMORY if device == "cpu" else _GPU_WORKING_MEMORY


def check_downloads(
    pool: PoolSpec, downloads: Mapping[str, Download], free: Mapping[str, int]
) -> None:
    """Refuses a pool that cannot fit, however it is placed, before its weights are fetched."""
    least = 0.0
    for spec in (spec for spec in (pool.target, *pool.drafters) if not spec.from_target):
        size, parameters = downloads[spec.model]
        each = QUANTISED_BYTES.get(spec.quantization.replace("auto", "int6"), 2)
        as_stored = not parameters or (spec.quantization, spec.dtype) == ("none", "auto")
        least += size if as_stored else parameters * each
    if least > (room := sum(free.values())):
        raise SetupError(
            f"not enough memory: the pool needs over {least / 1e9:.1f} GB, but {room / 1e9:.1f} GB "
            "is free; choose a smaller model or a smaller type. No weights were downloaded"
        )

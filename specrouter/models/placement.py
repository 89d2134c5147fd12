"""Decides, before any weights load, what runs each model and whether the pool fits in memory."""

import logging
from dataclasses import dataclass, replace

from specrouter.errors import SetupError
from specrouter.models import machine
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.native.support import obstacle
from specrouter.models.pool_file import ModelSpec, PoolSpec

log = logging.getLogger(__name__)

_QUANTISED_BYTES = {"int8": 34 / 32, "int6": 26 / 32, "int4": 18 / 32}  # Per weight, with scales.
_WORKING_MEMORY = 256 << 20
_USUAL_KV_MEMORY = 4 << 30
_USUAL_CONTEXTS = 64
_FEWEST_PAGES = 4


@dataclass(frozen=True)
class Placement:
    spec: ModelSpec  # With its back end decided.
    checkpoint: Checkpoint

    @property
    def layers(self) -> int:
        return self.spec.layers or self.checkpoint.layers

    @property
    def parameters(self) -> float:
        """Those that a pass multiplies by."""
        c = self.checkpoint
        head = self._embedding
        body = c.parameters - head * (2 if "lm_head.weight" in c.tensors else 1)
        return head + body * self.layers / c.layers

    @property
    def read_bytes(self) -> float:
        """The weights that a pass reads."""
        stored = self.checkpoint.bytes_per_parameter
        return self.parameters * _QUANTISED_BYTES.get(self.spec.quantization, stored)

    @property
    def held_bytes(self) -> float:
        """The main memory that loading the model takes."""
        quantised, c = self.spec.quantization != "none", self.checkpoint
        if self.spec.device != "cpu":
            return 0
        if self.spec.from_target:
            return self.read_bytes if quantised else 0
        own_embedding = quantised or "lm_head.weight" in c.tensors
        return self.read_bytes + own_embedding * self._embedding * c.bytes_per_parameter

    @property
    def kv_bytes(self) -> int:
        """Keys and values for one position."""
        c = self.checkpoint
        item = 2 if self.spec.backend == "native" else c.bytes_per_parameter
        return 2 * self.layers * c.kv_heads * c.head_dim * item

    @property
    def fingerprint(self) -> str:
        return f"{self.checkpoint.fingerprint} {self.spec.quantization} {self.layers} layers"

    @property
    def _embedding(self) -> int:
        return int(self.checkpoint.vocabulary * self.checkpoint.config.hidden_size)


def place(pool: PoolSpec, backend: str) -> list[Placement]:
    """The pool's models, cheapest first and the target last."""
    sources = dict.fromkeys(spec.model for spec in (pool.target, *pool.drafters))
    checkpoints = {source: Checkpoint(source) for source in sources}
    target = _place(pool.target, checkpoints[pool.target.model], backend)
    if target.spec.quantization != pool.target.quantization:
        raise SetupError(f"only the native back end can quantise {pool.target.name}")
    drafters = []
    for spec in pool.drafters:
        if not spec.from_target:
            drafters.append(_place(spec, checkpoints[spec.model], backend))
        elif target.spec.backend != "native":
            log.warning("Leaving out %s: it needs a target on the native back end", spec.name)
        elif (spec.layers or 0) > target.layers:
            raise SetupError(f"{spec.name} asks for {spec.layers} layers of {target.layers}")
        elif target.spec.quantization not in ("none", spec.quantization):
            raise SetupError(f"{spec.name} must have the quantization of its quantised target")
        else:
            drafters.append(Placement(replace(spec, backend="native"), target.checkpoint))
    return [*sorted(drafters, key=lambda placement: placement.read_bytes), target]


def count_pages(placements: list[Placement], context: int, memory: int | None, fixed: bool) -> int:
    """KV pages for each model. With `fixed`, they must hold the whole context."""
    page = PAGE_SIZE * sum(p.kv_bytes for p in placements if not p.spec.from_target)
    whole = -(-context // PAGE_SIZE)
    least = page * (whole if fixed else min(whole, _FEWEST_PAGES))
    weights = int(sum(placement.held_bytes for placement in placements)) + _WORKING_MEMORY
    free = machine.free_memory()
    on_cpu = any(placement.spec.device == "cpu" for placement in placements)
    if on_cpu and weights + (memory or least) > free:
        raise SetupError(
            f"not enough memory: the pool needs {weights / 1e9:.1f} GB and its KV cache "
            f"{(memory or least) / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free; choose a smaller "
            "pool, or lower --kv-memory or --max-model-len"
        )
    if memory is None:
        usual = max(min(_USUAL_KV_MEMORY, _USUAL_CONTEXTS * whole * page), whole * page)
        memory = max(least, min(usual, (free - weights) // 2))
    if memory < least:
        raise SetupError(
            f"--kv-memory is too small for {min(context, least // page * PAGE_SIZE)} tokens; "
            f"raise it to {-(-least // 2**20)}MiB"
        )
    return memory // page


def _place(spec: ModelSpec, checkpoint: Checkpoint, backend: str) -> Placement:
    wanted = spec.backend if spec.backend != "auto" else backend
    why_not = obstacle(checkpoint) if spec.device == "cpu" else f"it is on {spec.device}"
    if wanted == "native" and why_not:
        raise SetupError(f"{spec.name} cannot run natively: {why_not}; use the torch back end")
    if wanted != "torch" and not why_not:
        return Placement(replace(spec, backend="native"), checkpoint)
    if wanted == "auto":
        log.info("%s runs on torch, unquantised: %s", spec.name, why_not)
    return Placement(replace(spec, backend="torch", quantization="none"), checkpoint)

"""Builds a pool's executors, and checks each before it is used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from specrouter.backends import trust
from specrouter.backends.kv_plan import KvPlan
from specrouter.backends.native.support import is_built
from specrouter.errors import SetupError
from specrouter.memo import Memo, stamps
from specrouter.models.executor import Capacity, Executor
from specrouter.models.placement import Placement
from specrouter.models.sources.source import WIDENABLE

log = logging.getLogger(__name__)

# They speak of kernels that go unused, and of layers that are left out on purpose.
_NOISY = ("torchao", "torch.utils._pytree", "transformers")


class Distrusted(Exception):
    """The native executor's logits for the named model are not transformers'."""


class Loader:
    """Each back end is imported only if it is used: the native one may not have been built."""

    def __init__(self, threads: int, instruction_set: str | None, memo: Memo) -> None:
        self._threads = threads
        self._memo = memo
        self.instruction_set = "no native kernels"
        if is_built():
            from specrouter.backends.native.executor import open_cpu

            self._cpu, self.instruction_set = open_cpu(threads, instruction_set)

    def load(self, placements: list[Placement], kv: KvPlan) -> dict[str, Executor]:
        executors: dict[str, Executor] = {}
        for placement in reversed(placements):
            spec = placement.spec
            log.info("Loading %s: %s", spec.name, placement)
            target = executors[placements[-1].spec.name] if spec.from_target else None
            build = self._native if spec.backend == "native" else self._torch
            pages, near, states = kv.capacity(spec.name)
            capacity = Capacity(max(pages, len(trust.PAGES)), max(near, len(trust.PAGES)), states)
            try:
                with _quiet():
                    executors[spec.name] = build(placement, capacity, target)
            except MemoryError:
                if not target:
                    raise
                log.warning("Leaving out %s: there is not enough memory", spec.name)
            except SetupError as error:
                broken = isinstance(error, trust.BrokenWeights)
                if broken and placement is placements[-1]:
                    raise SetupError(f"cannot run {spec.model}: {error}") from error
                if not (target or broken):
                    raise
                log.warning("Leaving out %s: %s", spec.name, error)
        return executors

    def _torch(self, placement: Placement, capacity: Capacity, target: Any) -> Executor:
        from specrouter.backends.transformers.executor import TorchExecutor
        from specrouter.backends.transformers.kv_store import KvMemory

        if placement.source.quantised in WIDENABLE and not placement.widened:
            log.warning(
                "For %s's %s weights, transformers may download kernels from the hub and run them. "
                "--no-hub-kernels widens the weights instead",
                *(placement.spec.name, placement.source.quantised),
            )
        self._start_torch()
        return TorchExecutor(placement, target.memory if target else KvMemory(capacity))

    def _native(self, placement: Placement, capacity: Capacity, target: Any) -> Executor:
        from specrouter.backends.native.executor import NativeExecutor

        spec, source = placement.spec, placement.source
        if target:  # Its weights and its code have just been checked, as the target's.
            derived: Executor = target.derive(spec.quantization, spec.layers)
            return derived
        executor = NativeExecutor.load(source, spec.quantization, capacity, self._cpu)
        weights = stamps(source.files), source.fingerprint, source.architecture.context
        key = weights, spec.quantization, self.instruction_set
        self._memo.recall("check", key, lambda: self._check(executor, placement))
        return executor

    def _check(self, executor: Executor, placement: Placement) -> bool:
        """A failure is raised, so that it is never remembered."""
        from specrouter.backends.transformers.streaming import streaming_model

        spec, source = placement.spec, placement.source
        log.info("Checking %s against transformers, once", spec.name)
        self._start_torch()
        stock = trust.stock_logits(streaming_model(source), source)
        # Products with GGUF's blocks round their inputs as those with int8 do.
        stored = "int8" if source.in_blocks else spec.dtype
        if source.expert_parameters and not source.in_blocks:
            stored = "bfloat16"  # Any rounding can tip a near-tie between two experts.
        precision = stored if spec.quantization == "none" else spec.quantization
        if not trust.agree(trust.our_logits(executor.forward, source), stock, precision):
            raise Distrusted(spec.name)
        return True

    def _start_torch(self) -> None:
        """It takes seconds to import, so only what needs it does."""
        import torch

        torch.set_num_threads(self._threads)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides needless warnings, and a bar for mapping a file."""
    from transformers.utils import logging as theirs

    levels = {other: other.level for other in map(logging.getLogger, _NOISY)}
    shown = theirs.is_progress_bar_enabled()
    theirs.disable_progress_bar()
    for other in levels:
        other.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for other, level in levels.items():
            other.setLevel(level)
        if shown:
            theirs.enable_progress_bar()

"""Builds a pool's executors, and checks each before it is used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from specrouter.backends import load_checks
from specrouter.backends.heads.executor import HeadExecutor
from specrouter.backends.kv_plan import KvPlan
from specrouter.backends.native.support import is_built
from specrouter.backends.sharing import Shared
from specrouter.errors import SetupError, first_line, is_out_of_memory
from specrouter.memo import Memo, stamps
from specrouter.models import machine
from specrouter.models.executor import Capacity, Executor
from specrouter.models.placement import HeadPlacement, Placement, whole_copies

log = logging.getLogger(__name__)

# They speak of kernels that go unused, and of layers that are left out on purpose.
_NOISY = ("torchao", "torch.utils._pytree", "transformers")


class FailedCheck(Exception):
    """One of our own back ends failed its check on a model, which another must run."""

    def __init__(self, placement: Placement, cause: str) -> None:
        super().__init__(cause)
        self.model, self.backend = placement.spec.name, placement.spec.backend


class Loader:
    """Each back end is imported only if it is used: the native one may not have been built."""

    def __init__(
        self, threads: int, instruction_set: str | None, memo: Memo, shared: Shared
    ) -> None:
        self._weights = shared.weights
        self._threads = threads
        self._memo = memo
        self.instruction_set = "no native kernels"
        if is_built():
            from specrouter.backends.native.executor import open_cpu

            shared.cpu = shared.cpu or open_cpu(threads, instruction_set)
            self._cpu, self.instruction_set = shared.cpu

    def load(self, placements: list[Placement], kv: KvPlan) -> dict[str, Executor]:
        executors: dict[str, Executor] = {}
        for placement in reversed(placements):
            spec = placement.spec
            log.info("Loading %s: %s", spec.name, placement)
            target = executors[placements[-1].spec.name] if spec.from_target else None
            build = {"native": self._native, "triton": self._triton}.get(spec.backend, self._torch)
            if isinstance(placement, HeadPlacement):
                writers = (executors.get(p.spec.name) for p in whole_copies(placements))
                build = partial(self._head, [each for each in writers if each])
            (pages, local, states), least = (
                kv.capacity(spec.name),
                load_checks.pages_needed(spec.backend),
            )
            capacity = Capacity(max(pages, least), max(local, least), states)
            try:
                with quiet():
                    executors[spec.name] = build(placement, capacity, target)
            except MemoryError:
                if not (target or spec.automatic):
                    raise
                log.warning("Leaving out %s: there is not enough memory", spec.name)
            except SetupError as error:
                broken = isinstance(error, load_checks.BrokenWeights)
                if broken and placement is placements[-1]:
                    raise SetupError(f"cannot run {spec.model}: {error}") from error
                if not (target or broken or spec.automatic):
                    raise
                log.warning("Leaving out %s: %s", spec.name, error)
        return executors

    def _torch(self, placement: Placement, capacity: Capacity, target: Any) -> Executor:
        from specrouter.backends.kv_store import KvMemory
        from specrouter.backends.transformers.executor import TorchExecutor

        self._start_torch()
        return TorchExecutor(placement, target.memory if target else KvMemory(capacity))

    def _triton(self, placement: Placement, capacity: Capacity, target: Any) -> Executor:
        self._start_torch()
        try:
            return self._proved(placement, capacity, target)
        except load_checks.BrokenWeights:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise SetupError(
                    f"{placement.device} ran out of memory for {placement.spec.name}; "
                    "lower --kv-memory"
                ) from error
            # Triton says what went wrong after the kernel's source, or in the error's cause.
            cause = first_line(error.__cause__ or error)
            raise (SetupError(cause) if target else FailedCheck(placement, cause)) from error

    def _proved(self, placement: Placement, capacity: Capacity, target: Any) -> Executor:
        import torch
        import triton

        from specrouter.backends.graphs import cuda_recorder
        from specrouter.backends.triton.executor import TritonExecutor

        spec, source = placement.spec, placement.source
        executor = target.derive(placement) if target else TritonExecutor.load(placement, capacity)
        if not spec.layers:
            weights = stamps(source.files), source.fingerprint, source.architecture.context
            where = machine.device_name(placement.device), torch.__version__, triton.__version__
            key = weights, spec.quantization, spec.dtype, where
            self._memo.recall(
                "check", key, lambda: self._check(executor, placement, load_checks.LONG)
            )
        device = executor.weights.device
        executor.check_and_capture(cuda_recorder(device) if device.type == "cuda" else None)
        return executor

    def _native(self, placement: Placement, capacity: Capacity, target: Any) -> Executor:
        from specrouter.backends.native.executor import NativeExecutor

        spec, source = placement.spec, placement.source
        if target:  # Its weights and its code have just been checked, as the target's.
            derived: Executor = target.derive(spec.quantization, spec.layers)
            return derived
        executor = NativeExecutor.load(
            source,
            spec.quantization,
            capacity,
            self._cpu,
            placement.kv_dtype,
            placement.compact,
            self._weights,
        )
        weights = stamps(source.files), source.fingerprint, source.architecture.context
        key = weights, spec.quantization, placement.kv_dtype, self.instruction_set
        self._memo.recall("check", key, lambda: self._check(executor, placement))
        return executor

    def _head(self, writers: list[Any], placement: Any, capacity: Capacity, _: Any) -> Executor:
        """`writers` will leave it their states. The last is the target."""
        pieces: Any
        if placement.spec.backend == "native":
            from specrouter.backends.heads.native import NativePieces as pieces
        else:
            from specrouter.backends.heads.on_torch import TorchPieces as pieces

        head, target = placement.source, writers[-1]
        self._memo.recall(
            "head", (stamps(head.files), head.name), lambda: load_checks.is_finite(head)
        )
        try:
            lent = pieces(placement, capacity, target)
            executor = HeadExecutor(head, lent, lent.states, target)
            logits = executor.trial()
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise SetupError(
                    f"there is no memory for {head.name}; lower --kv-memory"
                ) from error
            raise SetupError(
                f"{head.name} does not match its config: {first_line(error)}"
            ) from error
        if not np.isfinite(logits).all():
            raise load_checks.BrokenWeights("its numbers overflow")
        for writer in writers:
            writer.leave_states(executor.states)
        return executor

    def _check(self, executor: Any, placement: Placement, count: int = load_checks.SHORT) -> bool:
        """A failure is raised, so that it is never remembered."""
        spec, source = placement.spec, placement.source
        log.info("Checking %s against transformers, once", spec.name)
        self._start_torch()
        layers = load_checks.layers_to_compare(source)
        # A model that is quantised as it loads is compared whole, since that hides NaN from
        # `known_finite`. So is one whose first layers disagree.
        if (spec.backend, spec.quantization) == ("native", "none") and layers < placement.layers:
            load_checks.is_finite(source, executor.weights.known_finite())
            if self._agrees(executor.derive("none", layers), placement, count, layers):
                return True
        if not self._agrees(executor, placement, count, placement.layers):
            raise FailedCheck(placement, "its logits there differ from transformers'")
        return True

    def _agrees(self, executor: Any, placement: Placement, count: int, layers: int) -> bool:
        from specrouter.backends.transformers.streaming import streaming_model

        spec, source = placement.spec, placement.source
        quantised = spec.quantization != "none"
        rounding = partial(load_checks.rounded_weights, executor.weights.rounded)
        try:
            model = streaming_model(source, rounding) if quantised else streaming_model(source)
            if layers < placement.layers:
                del model.get_decoder().layers[layers:]
            stock = load_checks.stock_logits(model, source, count)
        except load_checks.BadRounding as error:
            raise FailedCheck(placement, str(error)) from error
        # Products with GGUF's blocks round their inputs as those with int8 do.
        stored = "int8" if source.in_blocks else spec.dtype
        if source.expert_parameters and not source.in_blocks:
            stored = "bfloat16"  # Any rounding can tip a near-tie between two experts.
        if quantised or placement.kv_dtype == "int8":
            stored = "int8"
        ours = load_checks.our_logits(executor.forward, source, count)
        return load_checks.agree(ours, stock, stored)

    def _start_torch(self) -> None:
        """It takes seconds to import, so only what needs it does."""
        import torch

        torch.set_num_threads(self._threads)


@contextmanager
def quiet() -> Iterator[None]:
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

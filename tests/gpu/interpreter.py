"""Makes Triton's interpreter catch what would corrupt a GPU's memory, and makes it faster."""

import numpy as np
import torch
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from specrouter.backends.triton.launch import Kernel, Scratch


def tighten(monkeypatch):
    _check_addresses(monkeypatch)
    _poison_scratch(monkeypatch)
    _patch_once_a_launch(monkeypatch)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
    # It spends half its time on checks of overflow whose results only debug mode reads.
    monkeypatch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)


def _dot(builder, a, b, sums, *_):
    """Every row is summed alike, as on a GPU. On some CPUs, numpy's BLAS has an order for each."""
    left, right = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (a, b))
    product = np.einsum("...mk,...kn->...mn", left, right)
    return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)


def _check_addresses(monkeypatch):
    """Each load and store must lie within the memory of one of the launch's arguments."""
    builder, launch, ranges = interpreter.InterpreterBuilder, Kernel.launch, []

    def watched_launch(kernel, grid, arguments, named):
        assert all(grid), "CUDA refuses an empty grid"
        held = [a.untyped_storage() for a in arguments if isinstance(a, torch.Tensor)]
        ranges[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in held]
        with np.errstate(all="ignore"):  # Lanes that are masked off may hold anything.
            launch(kernel, grid, arguments, named)

    def watch(name, mask_at):
        access = getattr(builder, name)

        def watched(self, pointers, *others):
            used = pointers.data[others[mask_at].data.astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in ranges), "out of bounds"
            return access(self, pointers, *others)

        monkeypatch.setattr(builder, name, watched)

    monkeypatch.setattr(Kernel, "launch", watched_launch)
    watch("create_masked_load", 0)
    watch("create_masked_store", 1)


def _poison_scratch(monkeypatch):
    take = Scratch.__call__

    def poisoned(scratch, *arguments, **named):
        before, tensor = len(scratch._held), take(scratch, *arguments, **named)
        if len(scratch._held) > before:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
        return tensor

    monkeypatch.setattr(Scratch, "__call__", poisoned)


def _patch_once_a_launch(monkeypatch):
    """It would patch all of the language again at each call of a function, `tl.sum` included."""
    patch, launch, patched = interpreter._patch_lang, Kernel.launch, {}

    def patch_once(function):
        language = "core" in function.__globals__
        if language not in patched:
            patched[language] = patch(function)
        return patched[language]

    def fresh_launch(*arguments):
        patched.clear()
        launch(*arguments)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(Kernel, "launch", fresh_launch)

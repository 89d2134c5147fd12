"""How kernels are declared and launched, and the memory that they pass to one another."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
import triton.language as tl

_TILE = 1024  # The numbers that a program of four warps takes at a time: eight for each thread.


class Kernel:
    """Triton would compile anew for an integer of 1, a multiple of 16 or an aligned pointer, and
    might then sum in another order. Here it assumes nothing but that `aligned` are aligned."""

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...]) -> None:
        self.name = function.__name__
        parameters = inspect.signature(function).parameters.values()
        varying = [p.name for p in parameters if p.annotation is not tl.constexpr]
        self.jit = triton.jit(function, do_not_specialize=[n for n in varying if n not in aligned])

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        # A compiler that may fuse a product with a sum can do so in one variant and not another.
        self.launch(grid, arguments, named | {"enable_fp_fusion": False})

    def launch(self, grid: tuple[int, ...], arguments: tuple[Any, ...], named: Any) -> None:
        self.jit[grid](*arguments, **named)


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """`aligned` names the pointers that always start at a multiple of 16 bytes."""
    return lambda function: Kernel(function, aligned)


def inlined(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(function)


def on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def block(size: int) -> int:
    """The power of two that holds this many."""
    return 1 << (size - 1).bit_length()


def programs(size: int, each: int) -> int:
    return -(-size // each)


def tiling(size: int) -> dict[str, int]:
    """For a kernel whose programs take `ITEMS` whole vectors of this size."""
    padded = block(size)
    warps = min(16, 4 * max(1, padded // _TILE))
    return {"BLOCK": padded, "ITEMS": max(1, _TILE // padded), "num_warps": warps}


class Scratch:
    """One pass's working memory. Every layer gets the same tensor for the same role and shape."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[object, torch.Tensor] = {}

    def __call__(self, role: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        key = role, shape, dtype
        if key not in self._held:
            self._held[key] = torch.empty(shape, dtype=dtype, device=self._device)
        return self._held[key]

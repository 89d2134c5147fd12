"""Weights as the product kernel reads them: whole, or as small integers with a step for a group."""

from typing import NamedTuple

import torch

GROUP = 32  # The weights that share a step in our own quantisation, as on the CPU.
_OCTETS = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
}  # What holds eight fields, by their bits.


class Levels(NamedTuple):
    """A weight is step × level − minimum or, with no minimums, step × (level − 2^(bits − 1))."""

    bits: int
    levels: torch.Tensor  # [output][input], in [0, 2^bits)
    steps: torch.Tensor  # [output][group]
    minimums: torch.Tensor | None = None

    def widened(self) -> torch.Tensor:
        groups, steps = self.levels.view(*self.steps.shape, -1).float(), self.steps[..., None]
        if self.minimums is None:
            return (steps * (groups - (1 << self.bits - 1))).flatten(1)
        return (steps * groups - self.minimums[..., None]).flatten(1)


class Planes(NamedTuple):
    """Each is [output][...]."""

    low: torch.Tensor  # Whole weights, or the low four bits of each level, eight to a word.
    high: torch.Tensor | None = None  # Their other bits, eight to a word too.
    steps: torch.Tensor | None = None  # In float16, as are the minimums.
    minimums: torch.Tensor | None = None


class Matrix(NamedTuple):
    """Or the same matrix of all a layer's experts, one below the other."""

    planes: Planes
    bias: torch.Tensor | None
    outputs: int  # Of one expert.
    width: int
    bits: int  # Of a level, or 0 for whole weights.

    @property
    def group(self) -> int:
        return 0 if self.planes.steps is None else self.width // self.planes.steps.shape[1]


Stack = list[Matrix]  # Side by side. There are several if a file holds them in different types.


def quantise(weights: torch.Tensor, bits: int) -> Levels:
    """A group's largest weight gets level 0, on the side that has one level more."""
    groups, middle = weights.float().view(len(weights), -1, GROUP), 2 ** (bits - 1)
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    steps = (largest / -middle).half().float()
    levels = torch.where(steps == 0, 0, groups / steps).round().clamp(-middle, middle - 1) + middle
    return Levels(bits, levels.to(torch.uint8).flatten(1), steps[..., 0])


def planes_of(quantised: Levels) -> Planes:
    high = _octets(quantised.levels >> 4, quantised.bits - 4) if quantised.bits > 4 else None
    minimums = None if quantised.minimums is None else quantised.minimums.half()
    return Planes(_octets(quantised.levels & 15, 4), high, quantised.steps.half(), minimums)


def _octets(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """The first field is in the lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    joined = (fields.view(len(fields), -1, len(shifts)) << shifts).sum(-1, dtype=torch.uint8)
    return joined.view(_OCTETS[bits])

"""Inputs for an executor, and how far its logits are from those of transformers."""

import copy

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from specrouter.backends.native import _core
from specrouter.models.executor import Capacity
from tests import tiny

every_set = pytest.mark.parametrize("instruction_set", _core.instruction_sets())
TOKENS = np.random.default_rng(0).integers(tiny.VOCABULARY, size=150).tolist()
CAPACITY = Capacity(32, 32, 4)
PAGES = [7, 2, 9, 0, 4, 1, 8, 3, 6, 5]


def error(logits, expected, rows=1.0):
    """The worst in the best share of the rows, relative to the spread of a row's logits."""
    each = np.sqrt(((logits - expected) ** 2).mean(axis=1)) / expected.std(axis=1)
    return np.quantile(each, rows)


def stock(model, tokens):
    with torch.inference_mode():
        return model.float()(torch.tensor([tokens])).logits[0].numpy()


def as_kept(built, tokens):
    """transformers' float32 logits, with what the native executor keeps rounded as it is there."""

    def rounded(numbers, largest_level):
        step = torch.maximum(
            numbers.abs().amax(-1, keepdim=True).clamp(2**-20) / largest_level,
            numbers.norm(dim=-1, keepdim=True) / (65520 - numbers.shape[-1]),
        )
        return (numbers / step).round() * step

    class Rounding(DynamicCache):
        def update(self, keys, values, *others, **named):
            return super().update(rounded(keys, 32767), rounded(values, 4095), *others, **named)

    built = copy.deepcopy(built).float()
    for name, module in built.named_modules():
        if name.endswith(("in_proj_qkv", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba")):
            module.register_forward_hook(lambda _, __, out: out.half().float())
    with torch.inference_mode():
        cache = Rounding(config=built.config)
        return built(torch.tensor([tokens]), cache=cache).logits[0].numpy()

"""A stock transformers model that reads each weight from its file as needed, and keeps none."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from specrouter.models.executor import Array
from specrouter.models.sources.source import Source

_CHUNK = 1 << 20  # Weights widened at a time. They then stay in the CPU's cache.


Rounding = Callable[[str, Array], Array]  # Some rows of that module's matrix, as it is held.


def streaming_model(source: Source, rounding: Rounding = lambda _, rows: rows) -> Any:
    with init_empty_weights(include_buffers=False):
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        config = copy.deepcopy(source.config)
        model = AutoModelForCausalLM.from_config(config, dtype="float32", **plain).eval()
    for path, module in model.named_modules():
        matrix, streamed = (
            f"{path}.weight",
            isinstance(module, torch.nn.Linear | torch.nn.Embedding),
        )
        if matrix == "lm_head.weight" and source.architecture.tied:
            matrix = "model.embed_tokens.weight"
        for name, buffer in module.named_buffers(recurse=False):
            if f"{path}.{name}" in source.tensors:
                buffer.copy_(torch.from_numpy(source.floats(f"{path}.{name}")))
        for name, _ in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            setattr(module, name, _parameter(source, rounding, path, name, streamed))
        if isinstance(module, torch.nn.Linear):
            vars(module)["forward"] = partial(_multiply, source, rounding, matrix, module.bias)
        elif isinstance(module, torch.nn.Embedding):
            scale = getattr(module, "embed_scale", 1)
            vars(module)["forward"] = partial(_look_up, source, matrix, scale)
    return model


@dataclass
class _Experts:
    source: Source
    rounding: Rounding
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        weights = self.source.expert(self.name, int(index))
        # An expert's matrices are all held alike, so one of them names the rest.
        module = f"{self.name.rpartition('.')[0]}.{int(index)}.down_proj"
        return torch.from_numpy(self.rounding(module, weights))


def _parameter(source: Source, rounding: Rounding, path: str, name: str, streamed: bool) -> Any:
    if path.endswith(".experts"):
        return _Experts(source, rounding, f"{path}.{name}")
    unread = streamed and (name == "weight" or f"{path}.{name}" not in source.tensors)
    value = torch.empty(0) if unread else torch.from_numpy(source.floats(f"{path}.{name}"))
    return torch.nn.Parameter(value, requires_grad=False)


def _multiply(
    source: Source, rounding: Rounding, name: str, bias: Any, inputs: torch.Tensor
) -> torch.Tensor:
    outputs, width = source.tensor(name).shape
    step = max(1, _CHUNK // width)
    parts = (source.floats(name, slice(first, first + step)) for first in range(0, outputs, step))
    held = (rounding(name.removesuffix(".weight"), part) for part in parts)
    product = torch.cat([inputs @ torch.from_numpy(part).T for part in held], dim=-1)
    return product + bias if bias is not None and len(bias) else product


def _look_up(source: Source, name: str, scale: Any, tokens: torch.Tensor) -> Any:
    rows = [source.floats(name, slice(token, token + 1)) for token in tokens[0].tolist()]
    return torch.cat(list(map(torch.from_numpy, rows)))[None] * scale

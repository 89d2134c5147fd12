"""A stock transformers model that reads each weight from its file as needed, and keeps none."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from specrouter.models.executor import Array
from specrouter.models.sources.joined import pieces_of
from specrouter.models.sources.source import Rounding, Source, unrounded, usual_name

_CHUNK = 1 << 20  # Weights widened at a time. They then stay in the CPU's cache.


def streaming_model(source: Source, rounding: Rounding = unrounded) -> Any:
    with init_empty_weights(include_buffers=False):
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        config = copy.deepcopy(source.config)
        model = AutoModelForCausalLM.from_config(config, dtype="float32", **plain).eval()
    for theirs, module in model.named_modules():
        path = usual_name(theirs)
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
        if isinstance(module, torch.nn.Linear) and matrix not in source.tensors:
            pieces = pieces_of(config, matrix, module.out_features) or {matrix: np.arange(0)}
            vars(module)["forward"] = partial(_multiply_pieces, source, rounding, pieces)
        elif isinstance(module, torch.nn.Linear):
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
        return torch.from_numpy(self.source.expert(self.name, int(index), self.rounding))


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


def _multiply_pieces(
    source: Source, rounding: Rounding, pieces: dict[str, Array], inputs: torch.Tensor
) -> torch.Tensor:
    products = torch.cat([_multiply(source, rounding, name, None, inputs) for name in pieces], -1)
    return products[..., np.concatenate([*pieces.values()]).argsort()]


def _look_up(source: Source, name: str, scale: Any, tokens: torch.Tensor) -> Any:
    rows = [source.floats(name, slice(token, token + 1)) for token in tokens[0].tolist()]
    return torch.cat(list(map(torch.from_numpy, rows)))[None] * scale

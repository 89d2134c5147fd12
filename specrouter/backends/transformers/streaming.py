"""A stock transformers model that reads each weight from its file as needed, and keeps none."""

from functools import partial
from typing import Any

import torch

from specrouter.models.sources.source import Source

_CHUNK = 1 << 20  # Weights widened at a time. They then stay in the CPU's cache.


def streaming_model(source: Source) -> Any:
    model = source.skeleton()
    for path, module in model.named_modules():
        matrix = f"{path}.weight"
        if matrix == "lm_head.weight" and source.architecture.tied:
            matrix = "model.embed_tokens.weight"
        for name, parameter in list(module.named_parameters(recurse=False)):
            value = torch.empty(0)
            if parameter.dim() == 1 and (name != "bias" or f"{path}.bias" in source.tensors):
                value = torch.from_numpy(source.floats(f"{path}.{name}"))
            setattr(module, name, torch.nn.Parameter(value, requires_grad=False))
        if isinstance(module, torch.nn.Linear):
            vars(module)["forward"] = partial(_multiply, source, matrix, module.bias)
        elif isinstance(module, torch.nn.Embedding):
            vars(module)["forward"] = partial(_look_up, source, matrix)
    return model


def _multiply(source: Source, name: str, bias: Any, inputs: torch.Tensor) -> torch.Tensor:
    outputs, width = source.tensor(name).shape
    step = max(1, _CHUNK // width)
    parts = (source.floats(name, slice(first, first + step)) for first in range(0, outputs, step))
    product = torch.cat([inputs @ torch.from_numpy(part).T for part in parts], dim=-1)
    return product + bias if bias is not None and len(bias) else product


def _look_up(source: Source, name: str, tokens: torch.Tensor) -> torch.Tensor:
    rows = [source.floats(name, slice(token, token + 1)) for token in tokens[0].tolist()]
    return torch.cat(list(map(torch.from_numpy, rows)))[None]

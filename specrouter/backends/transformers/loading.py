"""Loads a transformers model where, and at the precision that, its placement says."""

import copy
from itertools import accumulate
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TorchAoConfig

from specrouter.errors import SetupError
from specrouter.models.placement import Placement


def load_model(placement: Placement) -> Any:
    """With transformers' plain attention, the only one that applies soft caps and sinks."""
    spec, config = placement.spec, copy.deepcopy(placement.source.config)
    options: dict[str, Any] = {"device_map": {"": placement.device}}
    if spec.layers:
        text = config.get_text_config()
        text.num_hidden_layers = spec.layers
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[: spec.layers]
    if placement.widened:
        config.quantization_config["dequantize"] = True
    if len(placement.shares) > 1:
        options["device_map"] = spread(placement)
    if spec.quantization != "none":
        options["quantization_config"] = TorchAoConfig(_recipe(spec.quantization, placement.device))
    model, report = placement.source.pretrained(
        config=config,
        dtype=getattr(torch, spec.dtype),
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    for name in sorted(report["missing_keys"]):  # transformers would make it up.
        raise SetupError(f"it lacks the tensor {name}; download it again")
    # On the CPU, transformers leaves weights mapped from their file. Overwriting that file would
    # change answers, and cutting it would kill the process.
    return model._apply(lambda tensor: tensor.clone() if tensor.is_cpu else tensor).eval()


def spread(placement: Placement) -> dict[str, str]:
    """A device map that follows the shares. All but the layers go on the first device, so tokens
    go in and logits come out there."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(placement.source.config))
    path, layers = layers_of(model)
    devices, steps = list(placement.shares), path.split(".")
    places: dict[str, str] = {}
    for depth, step in enumerate(steps):
        parent = model.get_submodule(".".join(steps[:depth]))
        parts = (
            *parent.named_children(),
            *parent.named_parameters(recurse=False),
            *parent.named_buffers(recurse=False),
        )
        places |= {
            ".".join([*steps[:depth], name]): devices[0] for name, _ in parts if name != step
        }
    ends, done = list(accumulate(placement.shares.values())), _size(model) - _size(layers)
    for index, layer in enumerate(layers):
        middle, done = (done + _size(layer) / 2) / _size(model), done + _size(layer)
        places[f"{path}.{index}"] = devices[sum(end < middle for end in ends)]
    return places


def layers_of(model: torch.nn.Module) -> tuple[str, torch.nn.ModuleList]:
    """Its layers, after their path."""
    stacks = [(name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
    return max(stacks, key=lambda stack: _size(stack[1]))


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _recipe(quantization: str, device: str) -> Any:
    from torchao import quantization as ao

    if quantization == "int8":
        return ao.Int8WeightOnlyConfig()
    if device.startswith("cuda"):  # This packing uses torch's own kernel, and needs no other.
        return ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
    int4 = torch.int4  # type: ignore[attr-defined]
    return ao.IntxWeightOnlyConfig(weight_dtype=int4, granularity=ao.PerGroup(32))

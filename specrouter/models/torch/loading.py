"""Loads a transformers model where, and at the precision that, its placement says."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, TorchAoConfig

from specrouter.models.placement import Placement

_SPREAD_SLACK = 1.1  # Layers are whole, so a device may have to take more than its share.


def load_model(placement: Placement) -> Any:
    """With transformers' plain attention, the only one that applies soft caps and sinks."""
    spec, shares = placement.spec, placement.shares
    options: dict[str, Any] = {"device_map": {"": placement.device}}
    if len(shares) > 1:
        # transformers also keeps room for the largest layer on each device.
        spare = 2 * placement.held_bytes / placement.layers
        limits = {
            d: int(s * _SPREAD_SLACK * placement.held_bytes + spare) for d, s in shares.items()
        }
        memory = {torch.device(d).index if "cuda" in d else d: size for d, size in limits.items()}
        options = {"device_map": "auto", "max_memory": memory}
    if spec.quantization != "none":
        options["quantization_config"] = TorchAoConfig(_recipe(spec.quantization, placement.device))
    model = AutoModelForCausalLM.from_pretrained(
        placement.checkpoint.folder,
        dtype=getattr(torch, spec.dtype),
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        **options,
    )
    if spec.layers:
        stacks = (m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        del next(m for m in stacks if len(m) == placement.checkpoint.layers)[spec.layers :]
    return model.eval()


def _recipe(quantization: str, device: str) -> Any:
    from torchao import quantization as ao

    if quantization == "int8":
        return ao.Int8WeightOnlyConfig()
    if device.startswith("cuda"):  # This packing uses torch's own kernel, and needs no other.
        return ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
    int4 = torch.int4  # type: ignore[attr-defined]
    return ao.IntxWeightOnlyConfig(weight_dtype=int4, granularity=ao.PerGroup(32))

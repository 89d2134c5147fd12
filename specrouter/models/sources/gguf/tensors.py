"""Finds each of transformers' tensors in a GGUF file."""

import math
import re
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from specrouter.models.sources.gguf.header import Entry
from specrouter.models.sources.gguf.settings import FACTORS
from specrouter.models.sources.source import shapes_of

# Within a layer: the names that the package's table lacks, or that take no ".weight".
_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
}
# A converter may join matrices that read the same input.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def renamed(family: str, config: Any, entries: dict[str, Entry]) -> dict[str, Entry]:
    """By transformers' names, once each is known to have its shape and a type that can be read.

    Raises ValueError with what is wrong.
    """
    layers, shapes = config.num_hidden_layers, shapes_of(config)
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(numbers[family], layers)
    left = {n: e for n, e in entries.items() if n not in FACTORS}
    found: dict[str, Entry] = {}
    names: dict[str, str] = {}
    for name, shape in shapes.items():
        block = f"blk.{_layer(name)}."
        if ".experts." in name:
            found |= _experts(left, block, name, shape)
        elif suffix := _NAMES.get(name.split(".", 3)[-1]):
            names[block + suffix] = name
        else:
            names[table.get_name(name, (".weight", ".bias")) or name] = name
    _cut_joined(left, {theirs: shapes[ours] for theirs, ours in names.items()})
    for theirs, ours in names.items():
        if theirs in left or not ours.endswith(".bias"):
            found[ours] = _take(left, theirs, shapes[ours])
    for name in left:
        raise ValueError(f"it holds {name!r:.60}, which {family} models lack")
    for dtype in {entry.dtype for entry in found.values()}:
        kind = gguf.GGMLQuantizationType[dtype]
        try:
            gguf.dequantize(np.zeros((1, 4 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise ValueError(f"its type {dtype} cannot be read; use another file") from None
    return found


def with_scales(
    family: str, entries: dict[str, Entry], numbers: Callable[[Entry], list[float]]
) -> dict[str, Entry]:
    """Puts each `.scale` tensor into the entry of the weights that it multiplies, as for NVFP4.

    An `.input_scale` is only for kernels that round their inputs to four bits, so it is left out.
    """
    found = dict(entries)
    for name, entry in entries.items():
        module, _, suffix = name.rpartition(".")
        weights = entries.get(f"{module}.weight")
        is_parameter = family == "gemma4" and name.split(".", 2)[-1] in _NAMES.values()
        if suffix not in ("scale", "input_scale") or not weights or is_parameter:
            continue
        if math.prod(entry.shape) != math.prod(weights.shape[:-2]):
            raise ValueError(f"its tensor {name!r:.60} does not have one number for each matrix")
        del found[name]
        if suffix == "scale":
            found[f"{module}.weight"] = weights._replace(scales=numbers(entry))
    return found


def row_bytes(entry: Entry) -> int:
    """A row of a vector is one number."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
    if math.prod(entry.shape[1:]) % weights:
        raise ValueError(f"a tensor of shape {entry.shape} cannot be {entry.dtype}")
    return int(math.prod(entry.shape[1:]) // weights * size)


def _layer(name: str) -> int:
    match = re.match(r"(?:blk|model\.layers)\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _take(left: dict[str, Entry], name: str, shape: list[int]) -> Entry:
    if name not in left:
        raise ValueError(f"it lacks the tensor {name}; download it again")
    entry = left.pop(name)
    if [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"its tensor {name} is {entry.shape}, and should be {shape}")
    row_bytes(entry := entry._replace(shape=shape))
    return entry


def _rows(entry: Entry, first: int, count: int) -> Entry:
    offset = entry.offset + first * row_bytes(entry)
    return entry._replace(offset=offset, shape=[count, *entry.shape[1:]])


def _cut_joined(left: dict[str, Entry], wanted: dict[str, list[int]]) -> None:
    for name in [name for name in left if name not in wanted and name.count(".") == 3]:
        _, layer, kind, suffix = name.split(".")
        parts = [f"blk.{layer}.{part}.{suffix}" for part in _JOINED.get(kind, ())]
        if parts and wanted.keys() >= set(parts):
            counts, first = [wanted[part][0] for part in parts], 0
            whole = _take(left, name, [sum(counts), *wanted[parts[0]][1:]])
            for part, count in zip(parts, counts, strict=True):
                left[part], first = _rows(whole, first, count), first + count


def _experts(left: dict[str, Entry], block: str, name: str, shape: list[int]) -> dict[str, Entry]:
    """Each expert's matrices within one of transformers' stacks."""
    module, _, stack = name.rpartition(".")
    kinds, (count, outputs, inputs) = stack.split("_")[:-1], shape
    outputs //= len(kinds)
    together = f"{block}ffn_{'_'.join(kinds)}_exps.weight" in left
    found = {}
    for group in [kinds] if together else [[kind] for kind in kinds]:
        height = len(group) * outputs
        entry = _take(left, f"{block}ffn_{'_'.join(group)}_exps.weight", [count, height, inputs])
        entry = entry._replace(shape=[count * height, inputs])
        for expert in range(count):
            for place, kind in enumerate(group):
                matrix = _rows(entry, expert * height + place * outputs, outputs)
                matrix = matrix._replace(scales=entry.scales[expert : expert + 1])
                found[f"{module}.{expert}.{kind}_proj.weight"] = matrix
    return found

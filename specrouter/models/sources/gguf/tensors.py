"""Finds each of transformers' tensors in a GGUF file."""

import math
import re
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from specrouter.models.sources.gguf.families import FACTORS
from specrouter.models.sources.gguf.header import Entry
from specrouter.models.sources.joined import pieces_of
from specrouter.models.sources.source import INTERLEAVING, shapes_of, stacked_kinds, usual_name

# Within a layer: the names that the package's table lacks, or that take no ".weight".
_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    **dict.fromkeys(("mamba.A_log", "mixer.A_log"), "ssm_a"),
    **dict.fromkeys(("mamba.D", "mixer.D"), "ssm_d"),
    **dict.fromkeys(("mamba.dt_bias", "mixer.dt_bias"), "ssm_dt.bias"),
    "self_attn.sinks": "attn_sinks.weight",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_mlp.gate_proj.weight": "ffn_gate_shexp.weight",
    "shared_mlp.up_proj.weight": "ffn_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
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

    def in_file(name: str) -> str:
        if suffix := _NAMES.get(name.split(".", 3)[-1]):
            return f"blk.{_layer(name)}.{suffix}"
        known = name.replace("model.", "backbone.", family.startswith("nemotron_h"))
        return table.get_name(known, (".weight", ".bias")) or name

    for name, shape in list(shapes.items()):
        pieces = pieces_of(config, name, shape[0])
        if ".experts." in name:
            found |= _experts(left, name, shape, config.model_type == INTERLEAVING)
        elif pieces and in_file(name) in left:
            whole = _take(left, in_file(name), shape)
            for piece, rows in pieces.items():
                found[piece] = whole._replace(shape=[len(rows), *shape[1:]], rows=rows.tolist())
        else:
            shapes |= {piece: [len(rows), *shape[1:]] for piece, rows in pieces.items()}
            names |= {in_file(each): each for each in pieces or [name]}
    _cut_joined(left, {theirs: shapes[ours] for theirs, ours in names.items()})
    for theirs, ours in names.items():
        if theirs in left or not ours.endswith(".bias"):
            found[usual_name(ours)] = _take(left, theirs, shapes[ours])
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
    stored = [math.prod(entry.shape)] if len(shape) == 1 else entry.shape  # A norm may have groups.
    if [n for n in stored if n != 1] != [n for n in shape if n != 1]:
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


def _experts(left: dict[str, Entry], name: str, shape: list[int], turned: bool) -> dict[str, Entry]:
    """Each expert's matrices, or their biases, within one of transformers' stacks."""
    module, _, stack = name.rpartition(".")
    block, suffix = f"blk.{_layer(name)}.", "bias" if stack.endswith("_bias") else "weight"
    kinds, count, (outputs, *inputs) = stacked_kinds(stack), shape[0], shape[1:][:: 1 - 2 * turned]
    outputs //= len(kinds)
    together = f"{block}ffn_{'_'.join(kinds)}_exps.{suffix}" in left
    found = {}
    for group in [kinds] if together else [[kind] for kind in kinds]:
        height = len(group) * outputs
        entry = _take(left, f"{block}ffn_{'_'.join(group)}_exps.{suffix}", [count, height, *inputs])
        entry = entry._replace(shape=[count * height, *inputs])
        for expert in range(count):
            for place, kind in enumerate(group):
                matrix = _rows(entry, expert * height + place * outputs, outputs)
                matrix = matrix._replace(scales=entry.scales[expert : expert + 1])
                found[f"{module}.{expert}.{kind}_proj.{suffix}"] = matrix
    return found

"""Translates a GGUF file's settings and tensors' names into transformers'."""

from typing import Any

import gguf
import numpy as np

from specrouter.models.sources.gguf.header import Entry

ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling, as a divisor for each frequency.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama.


def settings_of(metadata: dict[str, Any], entries: dict[str, Entry]) -> dict[str, Any]:
    """For transformers' config. Raises ValueError with what is wrong."""
    from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

    family = metadata["general.architecture"]
    if family == "clip" or metadata.get("general.type") == "mmproj":
        raise ValueError("it is a vision projector; give the language model's file")
    if metadata.get("general.type") == "adapter":
        raise ValueError("it is a LoRA adapter; merge it into its model, and give that file")
    if family not in _ARCHITECTURES or metadata.get(f"{family}.expert_count"):
        experts = " with experts" * (family in _ARCHITECTURES)
        raise ValueError(
            f"its architecture is {family!r:.40}{experts}; from GGUF, only "
            f"{', '.join(_ARCHITECTURES)} run, so give its safetensors"
        )
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    mapping: Any = GGUF_CONFIG_MAPPING[family]
    settings = {name: own[key] for key, name in mapping.items() if name and key in own}
    settings.pop("rope_theta", None)
    for key in ("block_count", "embedding_length", "feed_forward_length", "attention.head_count"):
        if type(own[key]) is not int or own[key] < 1:
            raise ValueError(f"its {key} is {own[key]!r:.20}")
    if own["block_count"] > len(entries):
        raise ValueError(f"it has too few tensors for {own['block_count']} layers")
    heads = settings["num_attention_heads"]
    head_dim = own.get("attention.key_length") or settings["hidden_size"] // heads
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rotary embedding covers only part of each head")
    return {
        "num_key_value_heads": heads,
        **settings,
        "model_type": family,
        "head_dim": head_dim,
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
        "rope_parameters": _rope(own),
    }


def _rope(own: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)}
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    kind = own.get("rope.scaling.type", "linear")
    if kind == "none" or factor == 1:
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its rotary embedding is scaled by {kind!r:.20}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        length = own.get("rope.scaling.original_context_length") or own["context_length"]
        rope["original_max_position_embeddings"] = length
        for name in ("beta_fast", "beta_slow"):
            if value := own.get(f"rope.scaling.yarn_{name}"):
                rope[name] = value
    return rope


def renamed(settings: dict[str, Any], entries: dict[str, Entry]) -> dict[str, Entry]:
    """By transformers' names, once each is known to have its shape and a type that can be read."""
    width, inner, dim = settings["hidden_size"], settings["intermediate_size"], settings["head_dim"]
    queries, keys = settings["num_attention_heads"] * dim, settings["num_key_value_heads"] * dim
    in_layer = {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    if settings["model_type"] == "qwen3":
        in_layer |= {"self_attn.q_norm": [dim], "self_attn.k_norm": [dim]}
    layers = settings["num_hidden_layers"]
    shapes = {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in in_layer.items()}
    shapes |= {"model.norm": [width], "model.embed_tokens": [settings["vocab_size"], width]}
    if not settings["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]

    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(numbers[settings["model_type"]], layers)
    left, found = dict(entries), {}

    def take(theirs: str, ours: str, shape: list[int]) -> None:
        if theirs not in left:
            raise ValueError(f"it lacks the tensor {theirs}; download it again")
        found[ours] = entry = left.pop(theirs)
        if entry.shape != shape:
            raise ValueError(f"its tensor {theirs} is {entry.shape}, and should be {shape}")

    for module, shape in shapes.items():
        take(f"{names.get_name(module)}.weight", f"{module}.weight", shape)
        if len(shape) == 2 and (bias := f"{names.get_name(module)}.bias") in left:
            take(bias, f"{module}.bias", shape[:1])
    if ROPE_FACTORS in left:
        take(ROPE_FACTORS, ROPE_FACTORS, [dim // 2])
    for name in left:
        raise ValueError(f"it holds {name!r:.60}, which {settings['model_type']} models lack")
    for dtype in {entry.dtype for entry in found.values()}:
        kind = gguf.GGMLQuantizationType[dtype]
        try:
            gguf.dequantize(np.zeros((1, 4 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise ValueError(f"its type {dtype} cannot be read; use another file") from None
    return found

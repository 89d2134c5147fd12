"""Translates a GGUF file's settings into those of transformers' config."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

Settings = dict[str, Any]
# Small tensors that are settings: divisors for the rotary embedding's frequencies.
FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_NO_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))


def settings_of(
    fields: Settings, tensors: Collection[str], factors: Mapping[str, list[float]]
) -> Settings:
    """`fields` are the file's, once mended. Raises ValueError with what is wrong."""
    family = fields["general.architecture"]
    if family == "clip" or fields.get("general.type") == "mmproj":
        raise ValueError("it is a vision projector; give the language model's file")
    if fields.get("general.type") == "adapter":
        raise ValueError("it is a LoRA adapter; merge it into its model, and give that file")
    kind, particulars = _FAMILIES.get(family, (None, None))
    fields = {**fields, **factors}
    if not particulars or (
        fields.get("expert_count") and "moe" not in family and family != "gemma4"
    ):
        raise ValueError(
            f"its architecture is {family!r:.40}{' with experts' * bool(particulars)}; from GGUF, "
            f"only {', '.join(_FAMILIES)} run, so give its safetensors"
        )
    layers = _count(fields, "block_count") - (fields.get("nextn_predict_layers") or 0)
    if layers > len(tensors):
        raise ValueError(f"it has too few tensors for {layers} layers")
    width, heads = _count(fields, "embedding_length"), _count(fields, "attention.head_count")
    head_dim = fields.get("attention.key_length") or width // heads
    settings: Settings = {
        "model_type": kind,
        "vocab_size": len(fields["tokenizer.ggml.tokens"]),
        "hidden_size": width,
        "intermediate_size": _count({"feed_forward_length": 1} | fields, "feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _count(
            {"attention.head_count_kv": heads} | fields, "attention.head_count_kv"
        ),
        "head_dim": head_dim,
        "max_position_embeddings": fields["context_length"],
        "rms_norm_eps": fields["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(f"blk.0.attn_{part}.bias" in tensors for part in ("q", "qkv")),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": _rope(fields, head_dim),
        **_NO_TOKENS,
    }
    if "partial_rotary_factor" in settings["rope_parameters"] and family not in _PARTLY_ROTATED:
        raise ValueError("its rotary embedding covers only part of each head")
    settings |= particulars(fields, settings)
    if family == "gemma4":
        first = settings["layer_types"].index("full_attention")
        settings["attention_k_eq_v"] = {
            f"blk.{first}.attn_{part}.weight" for part in ("v", "qkv")
        }.isdisjoint(tensors)
    return settings


def _count(fields: Settings, key: str) -> int:
    """The greatest, where there is one for each layer, unless the family says otherwise."""
    value = max(fields[key], default=None) if isinstance(fields[key], list) else fields[key]
    if type(value) is not int or value < 1:
        raise ValueError(f"its {key} is {value!r:.20}")
    return value


def _rope(fields: Settings, head_dim: int) -> Settings:
    rope = {"rope_type": "default", "rope_theta": fields["rope.freq_base"]}
    if (share := fields.get("rope.dimension_count", head_dim) / head_dim) != 1:
        rope["partial_rotary_factor"] = share
    factor = fields.get("rope.scaling.factor") or fields.get("rope.scale_linear") or 1.0
    kind = fields.get("rope.scaling.type", "linear")
    original = fields.get("rope.scaling.original_context_length") or fields["context_length"]
    fixed, short, long = map(fields.get, FACTORS)
    if fixed or long:  # LongRoPE is the one kind that takes any divisors, such as Llama 3's.
        return rope | {
            "rope_type": "longrope",
            "short_factor": short or fixed,
            "long_factor": long or fixed,
            "attention_factor": fields.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
            "factor": fields["context_length"] / original,
        }
    if kind == "none" or factor == 1:
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its rotary embedding is scaled by {kind!r:.20}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        for theirs, ours in _YARN.items():
            if (value := fields.get(f"rope.scaling.yarn_{theirs}")) is not None:
                rope[ours] = value
        if rope.get("mscale_all_dim"):
            rope["mscale"] = 1.0
    return rope


def _plain(fields: Settings, common: Settings) -> Settings:
    return {}


def _experts(fields: Settings, common: Settings) -> Settings:
    return {
        "num_experts": _count(fields, "expert_count"),
        "num_experts_per_tok": _count(fields, "expert_used_count"),
        "moe_intermediate_size": _count(fields, "expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _smollm3(fields: Settings, common: Settings) -> Settings:
    pattern = fields.get("attention.rope_pattern")
    return {"no_rope_layers": pattern and list(map(int, pattern))}


def _mistral3(fields: Settings, common: Settings) -> Settings:
    if not (growth := fields.get("attention.temperature_scale")):
        return {}
    rope = common["rope_parameters"] | {"llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _granite(fields: Settings, common: Settings) -> Settings:
    if fields.get("rope.scaling.finetuned") is False:
        raise ValueError("it has no rotary embedding; give its safetensors")
    return {
        "attention_multiplier": fields.get("attention.scale") or common["head_dim"] ** -0.5,
        "embedding_multiplier": fields.get("embedding_scale") or 1.0,
        "residual_multiplier": fields.get("residual_scale") or 1.0,
        "logits_scaling": fields.get("logit_scale") or 1.0,
        "num_local_experts": fields.get("expert_count") or 0,
        "num_experts_per_tok": fields.get("expert_used_count") or 0,
    }


def _phi3(fields: Settings, common: Settings) -> Settings:
    original = fields.get("rope.scaling.original_context_length") or fields["context_length"]
    window = fields.get("attention.sliding_window") or None
    return {"original_max_position_embeddings": original, "sliding_window": window}


def _gemma3(fields: Settings, common: Settings) -> Settings:
    layers, window = common["num_hidden_layers"], fields.get("attention.sliding_window")
    pattern = fields.get("attention.sliding_window_pattern", 6 if window else 1)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(layers)]
    sliding = {"rope_type": "default", "rope_theta": fields["rope.freq_base_swa"]}
    # Files do not hold this. Only the 27B, which has 62 layers, does not use its heads' width.
    wide = common["hidden_size"] // common["num_attention_heads"]
    return {
        "query_pre_attn_scalar": wide if layers == 62 else common["head_dim"],
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "rope_parameters": {
            "sliding_attention": sliding,
            "full_attention": common["rope_parameters"],
        },
        "final_logit_softcapping": fields.get("final_logit_softcapping") or None,
    }


def _gemma4(fields: Settings, common: Settings) -> Settings:
    def by_layer(key: str) -> list[int]:
        return (
            fields[key]
            if isinstance(fields[key], list)
            else [fields[key]] * common["num_hidden_layers"]
        )

    settings, inner = _gemma3(fields, common), by_layer("feed_forward_length")
    kv_heads = dict(zip(settings["layer_types"], by_layer("attention.head_count_kv"), strict=True))
    divisors = fields[FACTORS[0]]  # Huge for the dimensions that do not turn.
    settings["rope_parameters"]["full_attention"] = {
        "rope_type": "proportional",
        "rope_theta": fields["rope.freq_base"],
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    full = {"head_dim": common["head_dim"], "num_key_value_heads": kv_heads["full_attention"]}
    kinds = enumerate(settings["layer_types"])
    return settings | {
        "head_dim": _count(fields, "attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "per_layer_config": {index: full for index, kind in kinds if kind == "full_attention"},
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_kv_shared_layers": fields.get("attention.shared_kv_layers") or 0,
        "hidden_size_per_layer_input": fields.get("embedding_length_per_layer_input") or 0,
        "vocab_size_per_layer_input": common["vocab_size"],
        "enable_moe_block": bool(fields.get("expert_count")),
        "num_experts": fields.get("expert_count"),
        "top_k_experts": fields.get("expert_used_count"),
        "moe_intermediate_size": fields.get("expert_feed_forward_length"),
    }


def _qwen3_5(fields: Settings, common: Settings) -> Settings:
    layers, heads = range(common["num_hidden_layers"]), _count(fields, "ssm.time_step_rank")
    every = fields.get("full_attention_interval", 4)
    recurrent = fields.get("attention.recurrent_layers") or [
        (index + 1) % every for index in layers
    ]
    settings = {
        "layer_types": ["linear_attention" if recurrent[i] else "full_attention" for i in layers],
        "linear_conv_kernel_dim": _count(fields, "ssm.conv_kernel"),
        "linear_key_head_dim": _count(fields, "ssm.state_size"),
        "linear_num_key_heads": _count(fields, "ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": _count(fields, "ssm.inner_size") // heads,
        "partial_rotary_factor": common["rope_parameters"].get("partial_rotary_factor", 1.0),
        "tiled_value_heads": True,
    }
    if fields.get("expert_count"):
        shared = _count(fields, "expert_shared_feed_forward_length")
        settings |= _experts(fields, common) | {"shared_expert_intermediate_size": shared}
    return settings


_YARN = {
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "truncate": "truncate",
    "attn_factor": "attention_factor",
    "log_multiplier": "mscale_all_dim",
}
_PARTLY_ROTATED = ("phi3", "qwen35", "qwen35moe")
# By GGUF's name: transformers' name, and what the family adds to the common settings.
_FAMILIES: dict[str, tuple[str, Callable[[Settings, Settings], Settings]]] = {
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "llama": ("llama", _plain),  # Mistral's files say so too.
    "mistral3": ("llama", _mistral3),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _plain),
    "qwen2vl": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen3moe": ("qwen3_moe", _experts),
    "qwen3vl": ("qwen3", _plain),
    "qwen3vlmoe": ("qwen3_moe", _experts),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5),
    "smollm3": ("smollm3", _smollm3),
}

"""What each family of GGUF files adds to the settings that all have."""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]
# Small tensors that are settings: divisors for the rotary embedding's frequencies.
FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def count(fields: Settings, key: str) -> int:
    """The greatest, where there is one for each layer, unless the family says otherwise."""
    value = max(fields[key], default=None) if isinstance(fields[key], list) else fields[key]
    if type(value) is not int or value < 1:
        raise ValueError(f"its {key} is {value!r:.20}")
    return value


def has_no_rope(fields: Settings) -> bool:
    return fields.get("rope.scaling.finetuned") is False


def _plain(fields: Settings, common: Settings) -> Settings:
    return {}


def _experts(fields: Settings, common: Settings) -> Settings:
    return {
        "num_experts": count(fields, "expert_count"),
        "num_experts_per_tok": count(fields, "expert_used_count"),
        "moe_intermediate_size": count(fields, "expert_feed_forward_length"),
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
    if has_no_rope(fields) and common["model_type"] != "granitemoehybrid":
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
    sliding = {"rope_type": "default", "rope_theta": fields["rope.freq_base_swa"]}
    # Files do not hold this. Only the 27B, which has 62 layers, does not use its heads' width.
    wide = common["hidden_size"] // common["num_attention_heads"]
    return {
        "query_pre_attn_scalar": wide if layers == 62 else common["head_dim"],
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": _window_types(fields, common, 6 if window else 1),
        "rope_parameters": {
            "sliding_attention": sliding,
            "full_attention": common["rope_parameters"],
        },
        "final_logit_softcapping": fields.get("final_logit_softcapping") or None,
    }


def _gemma4(fields: Settings, common: Settings) -> Settings:
    settings, inner = _gemma3(fields, common), _by_layer(fields, common, "feed_forward_length")
    counts = _by_layer(fields, common, "attention.head_count_kv")
    kv_heads = dict(zip(settings["layer_types"], counts, strict=True))
    divisors = fields[FACTORS[0]]  # Huge for the dimensions that do not turn.
    settings["rope_parameters"]["full_attention"] = {
        "rope_type": "proportional",
        "rope_theta": fields["rope.freq_base"],
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    full = {"head_dim": common["head_dim"], "num_key_value_heads": kv_heads["full_attention"]}
    kinds = enumerate(settings["layer_types"])
    return settings | {
        "head_dim": count(fields, "attention.key_length_swa"),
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
    layers, heads = range(common["num_hidden_layers"]), count(fields, "ssm.time_step_rank")
    every = fields.get("full_attention_interval", 4)
    recurrent = fields.get("attention.recurrent_layers") or [
        (index + 1) % every for index in layers
    ]
    settings = {
        "layer_types": ["linear_attention" if recurrent[i] else "full_attention" for i in layers],
        "linear_conv_kernel_dim": count(fields, "ssm.conv_kernel"),
        "linear_key_head_dim": count(fields, "ssm.state_size"),
        "linear_num_key_heads": count(fields, "ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": count(fields, "ssm.inner_size") // heads,
        "partial_rotary_factor": common["rope_parameters"].get("partial_rotary_factor", 1.0),
        "tiled_value_heads": common["model_type"] != "qwen3_next",
    }
    if fields.get("expert_count"):
        shared = count(fields, "expert_shared_feed_forward_length")
        settings |= _experts(fields, common) | {"shared_expert_intermediate_size": shared}
    return settings


def _olmo(fields: Settings, common: Settings) -> Settings:
    """OLMo 3's files have OLMo 2's name, and a window."""
    if not (window := fields.get("attention.sliding_window")):
        return {}
    sliding = {
        "rope_type": "default",
        "rope_theta": fields.get("rope.freq_base_swa") or fields["rope.freq_base"],
    }
    return {
        "model_type": "olmo3",
        "sliding_window": window,
        "layer_types": _window_types(fields, common, 4),
        "rope_parameters": {
            "sliding_attention": sliding,
            "full_attention": common["rope_parameters"],
        },
    }


def _gpt_oss(fields: Settings, common: Settings) -> Settings:
    return {
        "intermediate_size": count(fields, "expert_feed_forward_length"),
        "num_local_experts": count(fields, "expert_count"),
        "num_experts_per_tok": count(fields, "expert_used_count"),
        "sliding_window": count(fields, "attention.sliding_window"),
        "layer_types": _window_types(fields, common, 2),
    }


def _lfm2(fields: Settings, common: Settings) -> Settings:
    kv_heads = _by_layer(fields, common, "attention.head_count_kv")
    settings = {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": count(fields, "shortconv.l_cache"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }
    if fields.get("expert_count"):
        settings |= _experts(fields, common) | {
            "num_dense_layers": fields.get("leading_dense_block_count", 0),
            "routed_scaling_factor": fields.get("expert_weights_scale") or 1.0,
        }
    return settings


def _granite_hybrid(fields: Settings, common: Settings) -> Settings:
    kv_heads = _by_layer(fields, common, "attention.head_count_kv")
    shared = fields.get("expert_shared_feed_forward_length") if fields.get("expert_count") else None
    return _granite(fields, common) | {
        "layer_types": ["full_attention" if heads else "linear_attention" for heads in kv_heads],
        "position_embedding_type": "nope" if has_no_rope(fields) else "rope",
        "shared_intermediate_size": shared or common["intermediate_size"],
        "mamba_n_heads": count(fields, "ssm.time_step_rank"),
        "mamba_n_groups": count(fields, "ssm.group_count"),
        "mamba_d_state": count(fields, "ssm.state_size"),
        "mamba_d_conv": count(fields, "ssm.conv_kernel"),
        "mamba_expand": count(fields, "ssm.inner_size") // common["hidden_size"],
    }


def _nemotron_h(fields: Settings, common: Settings) -> Settings:
    kv_heads = _by_layer(fields, common, "attention.head_count_kv")
    widths = _by_layer(fields, common, "feed_forward_length")
    heads, mlp = count(fields, "ssm.time_step_rank"), "moe" if fields.get("expert_count") else "mlp"
    settings = {
        "layers_block_type": [
            "full_attention" if attends else mlp if width else "linear_attention"
            for attends, width in zip(kv_heads, widths, strict=True)
        ],
        "layer_norm_epsilon": common["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": count(fields, "ssm.inner_size") // heads,
        "n_groups": count(fields, "ssm.group_count"),
        "ssm_state_size": count(fields, "ssm.state_size"),
        "conv_kernel": count(fields, "ssm.conv_kernel"),
    }
    if mlp == "mlp":
        return settings
    return settings | {
        "n_routed_experts": count(fields, "expert_count"),
        "num_experts_per_tok": count(fields, "expert_used_count"),
        "moe_intermediate_size": count(fields, "expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": count(fields, "expert_shared_feed_forward_length"),
        "norm_topk_prob": bool(fields.get("expert_weights_norm")),
        "routed_scaling_factor": fields.get("expert_weights_scale") or 1.0,
        "n_group": fields.get("expert_group_count") or 1,
        "moe_latent_size": fields.get("moe_latent_size"),
    }


def _by_layer(fields: Settings, common: Settings, key: str) -> list[int]:
    value, layers = fields[key], common["num_hidden_layers"]
    return value[:layers] if isinstance(value, list) else [value] * layers


def _window_types(fields: Settings, common: Settings, period: int) -> list[str]:
    """Unless the file says otherwise, the last layer of each period has no window."""
    pattern = fields.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(common["num_hidden_layers"])]
    return ["sliding_attention" if each else "full_attention" for each in pattern]


# By GGUF's name: transformers' name, and what the family adds to the common settings.
FAMILIES: dict[str, tuple[str, Callable[[Settings, Settings], Settings]]] = {
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granite", _granite),
    "granitehybrid": ("granitemoehybrid", _granite_hybrid),
    "granitemoe": ("granitemoe", _granite),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2),
    "llama": ("llama", _plain),  # Mistral's files say so too.
    "mistral3": ("llama", _mistral3),
    "nemotron_h": ("nemotron_h", _nemotron_h),
    "nemotron_h_moe": ("nemotron_h", _nemotron_h),
    "olmo2": ("olmo2", _olmo),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _plain),
    "qwen2vl": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen3moe": ("qwen3_moe", _experts),
    "qwen3next": ("qwen3_next", _qwen3_5),
    "qwen3vl": ("qwen3", _plain),
    "qwen3vlmoe": ("qwen3_moe", _experts),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5),
    "smollm3": ("smollm3", _smollm3),
}

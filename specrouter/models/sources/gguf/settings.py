"""Translates a GGUF file's settings into those of transformers' config."""

from collections.abc import Collection, Mapping

from specrouter.models.sources.gguf.families import FACTORS, FAMILIES, Settings, count, has_no_rope

_NO_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
_YARN = {
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "truncate": "truncate",
    "attn_factor": "attention_factor",
    "log_multiplier": "mscale_all_dim",
}
_ALSO_WITH_EXPERTS = ("gemma4", "gpt-oss", "granitehybrid", "qwen3next")  # Beside any named "moe".
_PARTLY_ROTATED = ("phi3", "qwen3next", "qwen35", "qwen35moe")


def settings_of(
    fields: Settings, tensors: Collection[str], factors: Mapping[str, list[float]]
) -> Settings:
    """`fields` are the file's, once mended. Raises ValueError with what is wrong."""
    family = fields["general.architecture"]
    if family == "clip" or fields.get("general.type") == "mmproj":
        raise ValueError("it is a vision projector; give the language model's file")
    if fields.get("general.type") == "adapter":
        raise ValueError("it is a LoRA adapter; merge it into its model, and give that file")
    kind, particulars = FAMILIES.get(family, (None, None))
    fields = {**fields, **factors}
    if not particulars or (
        fields.get("expert_count") and "moe" not in family and family not in _ALSO_WITH_EXPERTS
    ):
        raise ValueError(
            f"its architecture is {family!r:.40}{' with experts' * bool(particulars)}; from GGUF, "
            f"only {', '.join(FAMILIES)} run, so give its safetensors"
        )
    layers = count(fields, "block_count") - (fields.get("nextn_predict_layers") or 0)
    if layers > len(tensors):
        raise ValueError(f"it has too few tensors for {layers} layers")
    width, heads = count(fields, "embedding_length"), count(fields, "attention.head_count")
    head_dim = fields.get("attention.key_length") or width // heads
    settings: Settings = {
        "model_type": kind,
        "vocab_size": len(fields["tokenizer.ggml.tokens"]),
        "hidden_size": width,
        "intermediate_size": count({"feed_forward_length": 1} | fields, "feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": count(
            {"attention.head_count_kv": heads} | fields, "attention.head_count_kv"
        ),
        "head_dim": head_dim,
        "max_position_embeddings": fields["context_length"],
        "rms_norm_eps": fields["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(f"blk.0.attn_{part}.bias" in tensors for part in ("q", "qkv")),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": {} if has_no_rope(fields) else _rope(fields, head_dim),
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

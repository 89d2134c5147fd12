"""The shapes of any model that can be rolled back, and why any other cannot run."""

from collections.abc import Iterable
from typing import Any

from specrouter.errors import SetupError
from specrouter.models.architecture import Architecture, Block, Layer, ResidualBranch
from specrouter.models.parts.attention import Attention

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_RECURRENT = {"linear_attention", "mamba", "conv", "hybrid", "recurrent"}


def outline(name: str, whole: Any, replaced: Iterable[str] = ()) -> Architecture:
    """Every layer has attention alone, even those of the types that the caller will replace."""
    config = whole.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    _refuse(name, whole, set(kinds or ()).difference(_ATTENTION, replaced))
    layers = tuple(
        Layer((Block((ResidualBranch("", _attention(config.per_layer_config[index], kind)),)),))
        for index, kind in enumerate(kinds or ["sliding_attention"] * config.num_hidden_layers)
    )
    return Architecture(
        whole.model_type,
        config.vocab_size,
        config.hidden_size,
        layers,
        bool(getattr(config, "tie_word_embeddings", False)),
        *_context(config),
        _expert_share(config),
        gap=f"its architecture is {whole.model_type}",
    )


def _refuse(name: str, config: Any, other_layers: set[str]) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    kind, model = type(config), f"{name} is a {config.model_type} model"
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    two_parts = getattr(config, "is_encoder_decoder", False)
    if encoder or both_ways or two_parts or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise SetupError(f"{model}, which does not continue a text; choose a decoder-only one")
    if other_layers & _RECURRENT or not getattr(
        config.get_text_config(), "num_attention_heads", None
    ):
        raise SetupError(
            f"{model}, whose recurrent state cannot be rolled back; choose one with attention in "
            "every layer, or a hybrid of the Qwen, LFM2, Granite 4 or Nemotron-H families"
        )
    if other_layers:
        raise SetupError(f"{model}, whose {min(other_layers)} layers cannot be paged")


def check_paging(name: str, whole: Any) -> None:
    """For a family that is known only in outline."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(whole)]
    if not causal.is_backend_compatible():
        raise SetupError(
            f"cannot run {name}: transformers cannot page the attention of {whole.model_type}"
        )


def _attention(config: Any, kind: str) -> Attention:
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if getattr(config, "kv_lora_rank", None):  # It is expanded before it reaches the pages.
        kv_heads, dim = heads, config.qk_nope_head_dim + config.qk_rope_head_dim
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else 0
    values = getattr(config, "v_head_dim", None) or dim
    return Attention(heads, kv_heads, dim, values, dim**-0.5, window or 0)


def _expert_share(config: Any) -> float:
    def first(*names: str) -> int:
        return next(filter(None, (getattr(config, name, None) for name in names)), 0)

    chosen = first("num_experts_per_tok", "top_k_experts")
    count = first("num_experts", "num_local_experts", "n_routed_experts")
    return chosen / count if chosen and count else 1.0


def _context(config: Any) -> tuple[int, str]:
    claimed = getattr(config, "max_position_embeddings", None) or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or claimed
    if rope.get("rope_type") == "yarn":
        claimed = max(claimed, int(original * (rope.get("factor") or 1)))
    limits = [(claimed, "")]
    if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
        cause = f" (a --max-model-len of up to {claimed} takes its LongRoPE's long factors)"
        limits.append((original, cause))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limits.append((config.attention_chunk_size, " (one chunk of its attention)"))
    return min(limits)

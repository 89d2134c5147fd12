"""The shapes of any model with attention in every layer."""

from typing import Any

from specrouter.errors import SetupError
from specrouter.models.architecture import Architecture, Attention, Layer

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def outline(name: str, whole: Any) -> Architecture:
    config = whole.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if set(kinds or ()) - _ATTENTION_LAYERS or not getattr(config, "num_attention_heads", None):
        raise SetupError(
            f"{name} is a {whole.model_type} model, whose recurrent state cannot be "
            "rolled back; choose one with attention in every layer"
        )
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    window = getattr(config, "sliding_window", None) or 0
    layers = tuple(
        Layer(Attention(heads, kv_heads, head_dim, window if kind == "sliding_attention" else 0))
        for kind in kinds or ["sliding_attention"] * config.num_hidden_layers
    )
    return Architecture(
        whole.model_type,
        config.vocab_size,
        config.hidden_size,
        layers,
        bool(getattr(config, "tie_word_embeddings", False)),
        *_context(config),
        gap=f"its architecture is {whole.model_type}",
    )


def _context(config: Any) -> tuple[int, str]:
    limits = [(getattr(config, "max_position_embeddings", None) or 2048, "")]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        cause = " (beyond that, its LongRoPE would depend on the batch)"
        limits.append((rope["original_max_position_embeddings"], cause))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limits.append((config.attention_chunk_size, " (one chunk of its attention)"))
    return min(limits)

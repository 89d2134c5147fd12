"""Finds the text model in a checkpoint, which may wrap it together with vision and audio."""

import re
from collections.abc import Collection
from typing import Any

from specrouter.models.sources.source import usual_name

# The prefixes that wrappers give their text model, and what transformers' own class has there.
PREFIXES = {
    r"^(?:model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language|text)_model\.(?:model\.)?": "model.",
}
_OTHER_PARTS = re.compile(r"(model\.)?(mtp|visual|vision_\w+|audio_\w+)\.")
# On text, their rotary embedding in three sections is the plain one.
_PLAIN = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
# What checkpoints call some tensors, and what transformers or the usual experts do.
_RENAMED = {
    r"moe\.input_linear\.weight": "moe.experts.gate_up_proj",
    r"moe\.output_linear\.weight": "moe.experts.down_proj",
    r"moe\.router\.layer\.": "moe.router.",
    r"^backbone\.": "model.",
    r"(feed_forward\.experts\.\d+)\.w1": r"\1.gate_proj",
    r"(feed_forward\.experts\.\d+)\.w2": r"\1.down_proj",
    r"(feed_forward\.experts\.\d+)\.w3": r"\1.up_proj",
}


def text_config(whole: Any) -> Any:
    """The config of the text model alone, if transformers can run that."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    text = whole.get_text_config()
    if plain := _PLAIN.get(text.model_type):
        settings = text.to_dict() | {"model_type": plain, "norm_topk_prob": True}
        rope = settings["rope_parameters"].items()
        settings["rope_parameters"] = {k: v for k, v in rope if "mrope" not in k and k != "type"}
        text = AutoConfig.for_model(**settings)
    if whole.is_encoder_decoder or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return whole
    for name in ("tie_word_embeddings", "quantization_config", "eos_token_id"):
        if value := getattr(whole, name, None):
            setattr(text, name, value)
    return text


def text_tensors(stored: Collection[str]) -> dict[str, str]:
    """For each of the text model's names, the checkpoint's."""
    wrapped = any(re.match(prefix, name) for name in stored for prefix in PREFIXES)
    found = {}
    for name in stored:
        plain_name = name
        for prefix, plain in PREFIXES.items():
            plain_name = re.sub(prefix, plain, plain_name)
        if plain_name == name and (_OTHER_PARTS.match(name) or (wrapped and "lm_head" not in name)):
            continue
        for old, new in _RENAMED.items():
            plain_name = re.sub(old, new, plain_name)
        found[usual_name(plain_name)] = name
    return found


def prediction_tensors(stored: Collection[str]) -> dict[str, str]:
    """The same for its first layer that predicts a further token."""
    found = (re.fullmatch(r"(?:model\.)?mtp\.(?!layers\.[1-9])(.+)", name) for name in stored)
    return {f"model.{match[1]}": match[0] for match in found if match}

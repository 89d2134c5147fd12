"""Models with random weights in real shapes, named as in random:1b."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _shape(kind: str, *sizes: int, tied: bool = True, **others: Any) -> dict[str, Any]:
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    named = dict(zip(keys, sizes, strict=True))
    return {"model_type": kind, "tie_word_embeddings": tied} | named | others


SHAPES = {
    "tiny": _shape("llama", 256, 512, 2, 8, 8, 512),
    # These two are small enough for Triton's interpreter.
    "micro": _shape("llama", 64, 64, 1, 2, 1, 258),
    "nano": _shape("llama", 32, 32, 1, 1, 1, 258),
    "1b": _shape("llama", 2048, 8192, 16, 32, 8, 128256),
    "8b": _shape("llama", 4096, 14336, 32, 32, 8, 128256, tied=False),
    "0.5b": _shape("llama", 1024, 3072, 24, 16, 8, 128256),
    "qwen3.5-27b": _shape(
        "qwen3_5_text", 5120, 17408, 64, 24, 4, 248320, tied=False, linear_num_value_heads=48
    ),
    "qwen3.5-2b": _shape("qwen3_5_text", 2048, 6144, 24, 8, 2, 248320, linear_num_value_heads=16),
    "granite-3b-a800m": _shape(
        "granitemoe", 1536, 512, 32, 24, 8, 49155, num_local_experts=40, num_experts_per_tok=8
    ),
    "lfm2-1.2b": _shape(
        "lfm2", 2048, 12288, 16, 32, 8, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "granite-4-h-1b": _shape(
        "granitemoehybrid",
        1536,
        4096,
        40,
        12,
        4,
        100352,
        layer_types=["attention" if index % 10 == 5 else "mamba" for index in range(40)],
        shared_intermediate_size=4096,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=48,
        mamba_d_state=128,
    ),
    # Six of its 48 layers, with a smaller vocabulary so that the head keeps its share of a pass.
    "qwen3-30b-a3b": _shape("qwen3_moe", 2048, 6144, 6, 32, 4, 18992, tied=False, head_dim=128),
}


def source(model: str, scratch: Path) -> str:
    """Any other model is left as it is named."""
    if not model.startswith("random:"):
        return model
    name = model.removeprefix("random:")
    if not (scratch / name).exists():
        with torch.device(DEVICE):
            config = AutoConfig.for_model(**SHAPES[name])
            tiny.save(
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), scratch / name
            )
        torch.cuda.empty_cache()
    return str(scratch / name)

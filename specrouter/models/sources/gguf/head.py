"""A draft head in a GGUF file of its own, presented as the checkpoint that it was made from."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.models.architecture import Architecture
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.gguf.families import FACTORS, Settings
from specrouter.models.sources.gguf.header import read_header
from specrouter.models.sources.gguf.mends import mended
from specrouter.models.sources.gguf.settings import settings_of
from specrouter.models.sources.gguf.source import Gguf, numbers_of, prediction_entries
from specrouter.models.sources.source import Source

_ASSISTANT = "gemma4-assistant"
# A file's names for modules, and a checkpoint's.
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_IN_LAYERS = {
    **{f"attn_{kind}": f"self_attn.{kind}_proj" for kind in "qkv"},
    **{f"attn_{kind}_norm": f"self_attn.{kind}_norm" for kind in "qk"},
    **{f"ffn_{kind}": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "attn_norm_2": "hidden_norm",
    "ffn_norm": "post_attention_layernorm",
}
_BY_FAMILY = {
    "eagle3": {"enc.output_norm": "input_norm"},
    "dflash": {"enc.output_norm": "hidden_norm"},
    _ASSISTANT: {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


class GgufHead(Gguf):
    """Its methods raise KeyError or ValueError if the file is not what it should be."""

    def __init__(self, name: str) -> None:
        self.name, self._parts = name, locating.fetch(name)
        self._fields, self._in_file = mended(*read_header(self._parts))
        self._family = self._fields["general.architecture"]
        self._known = {"settings": self._family}

    def checkpoint_config(self) -> dict[str, Any]:
        """As its config.json was, or empty for a layer that predicts a further token."""
        fields = self._fields
        if self._family == _ASSISTANT:
            return {
                "model_type": "gemma4_assistant",
                "text_config": self._settings("gemma4") | {"vocab_size_per_layer_input": 0},
                "backbone_hidden_size": fields["embedding_length_out"],
                "use_ordered_embeddings": False,
            }
        if self._family == "eagle3":
            return {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": self._settings("llama") | self._windows(),
                "eagle_aux_hidden_state_layer_ids": fields["target_layers"],
                "target_hidden_size": fields.get("target_hidden_size"),
                "norm_before_residual": fields.get("norm_before_residual"),
            }
        if self._family == "dflash":
            own = {
                "block_size": fields["block_size"],
                "target_layer_ids": [entered - 1 for entered in fields["target_layers"]],
                "mask_token_id": fields["tokenizer.ggml.mask_token_id"],
                "causal": fields.get("attention.causal"),
            }
            return self._settings("llama") | self._windows() | {"dflash_config": own}
        return {}

    def list_tensors(self, architecture: Architecture, rename: Callable[[str], str]) -> None:
        """`rename` takes a checkpoint's name, and gives "" for a tensor that is not used."""
        self.architecture = architecture
        entries = ((rename(self._in_checkpoint(n)), e) for n, e in self._in_file.items())
        self._list_tensors({name: entry for name, entry in entries if name and name not in FACTORS})

    def as_prediction_layer(self, target: Source) -> Source:
        trunk = self._fields["block_count"] - self._fields["nextn_predict_layers"]
        settings = self._settings(self._family, block_count=1)
        if not (entries := prediction_entries(self._family, settings, self._in_file, trunk)):
            raise ValueError("its layer lacks some tensors; download it again")
        self.architecture = target.with_one_layer().architecture
        self._list_tensors(entries)
        return self

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        if name != "d2t":
            return super().floats(name, rows)
        # The file has the target's ids, where a checkpoint has how far each lies from its own.
        ids = self._stored(name, slice(None)).view(np.int64).ravel()
        return (ids - np.arange(len(ids))).astype(np.float32)[rows]

    def _settings(self, family: str, **changes: Any) -> Settings:
        fields = self._fields | {"general.architecture": family, "nextn_predict_layers": 0}
        listed = self._in_file.items()
        factors = {name: numbers_of(self._parts, e) for name, e in listed if name in FACTORS}
        return settings_of(fields | changes, self._in_file, factors)

    def _windows(self) -> Settings:
        window, layers = self._fields.get("attention.sliding_window"), self._fields["block_count"]
        pattern = self._fields.get("attention.sliding_window_pattern") or [window] * layers
        kinds = ["sliding_attention" if each else "full_attention" for each in pattern]
        return {"sliding_window": window, "layer_types": kinds}

    def _in_checkpoint(self, name: str) -> str:
        module, _, suffix = name.rpartition(".")
        names = _OUTSIDE_LAYERS | _IN_LAYERS | _BY_FAMILY[self._family]
        if not (found := re.fullmatch(r"blk\.(\d+)\.(.+)", module)):
            return f"{names[module]}.{suffix}" if module in names else name
        if found[2] == "layer_output_scale":
            return f"model.layers.{found[1]}.layer_scalar"
        return f"model.layers.{found[1]}.{names.get(found[2], found[2])}.{suffix}"

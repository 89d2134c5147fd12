"""Makes a published GGUF file read like one from today's converter in llama.cpp.

Older converters and Ollama's use other names, leave out keys, and keep tensors that text never
needs. The check at load reads the same metadata, so it cannot notice a wrong value. A key that a
file omits therefore has a default only here, and only if all of its family's models agree on it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from specrouter.models.sources.gguf import plain_templates
from specrouter.models.sources.gguf.header import Entry

_WORDS, _PRE, _TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.ggml.pre", "tokenizer.chat_template"
_BASE, _EPSILON = "rope.freq_base", "attention.layer_norm_rms_epsilon"

# What Ollama calls a family, a key or the end of a tensor's name, and what llama.cpp calls it.
FAMILY_NAMES = {
    "gptoss": "gpt-oss",
    "nemotron_h_omni": "nemotron_h_moe",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
_KEY_NAMES = {
    "rope.global.freq_base": _BASE,
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSOR_NAMES = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
# Vision, audio, their projectors, and Ollama's own form of the layer that predicts a further token.
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
# Ollama writes these where it does not know the value.
_UNKNOWN = {_PRE: "default", _BASE: 0, _EPSILON: 0, "feed_forward_length": 0}


@dataclass
class _File:
    fields: dict[str, Any]  # The metadata, with no family before its keys.
    entries: dict[str, Entry]

    @property
    def has_vision(self) -> bool:
        """Only Ollama keeps that in the text model's file."""
        return any(name.startswith(_NOT_TEXT) for name in self.entries)

    def default(self, values: dict[str, Any]) -> None:
        self.fields |= values | self.fields  # In place, since a mend may be holding it.

    def rename(self, old: str, new: str) -> None:
        """In every tensor's name. `old` is a regular expression."""
        self.entries = {re.sub(old, new, name): entry for name, entry in self.entries.items()}


_Mend = Callable[[_File], None]


def mended(
    metadata: dict[str, Any], entries: dict[str, Entry]
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """In the metadata that it returns, keys no longer begin with the family's name."""
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise ValueError(
            "its weights expect a Hadamard transform of their inputs; use another file"
        )
    written = metadata["general.architecture"]
    family = FAMILY_NAMES.get(written, written)
    file = _File({key.removeprefix(f"{written}."): v for key, v in metadata.items()}, dict(entries))
    file.fields["general.architecture"] = family
    for key in [key for key, unknown in _UNKNOWN.items() if file.fields.get(key) == unknown]:
        del file.fields[key]
    file.default({new: file.fields[old] for old, new in _KEY_NAMES.items() if old in file.fields})
    for mend in (_fit_vocabulary, *_MENDS.get(family, ())):
        mend(file)
    text = {name: entry for name, entry in file.entries.items() if not name.startswith(_NOT_TEXT)}
    return file.fields, {_usual_name(name): entry for name, entry in text.items()}


def _usual_name(tensor: str) -> str:
    *block, rest = tensor.split(".", 2)
    return ".".join([*block, _TENSOR_NAMES.get(rest, rest)])


def _defaults(values: dict[str, Any]) -> _Mend:
    return lambda file: file.default(values)


def _fit_vocabulary(file: _File) -> None:
    """The embedding has the true size. A list may go on to an image's tokens, or lack padding."""
    if _WORDS in file.fields and (embedding := file.entries.get("token_embd.weight")):
        rows, words = embedding.shape[0], file.fields[_WORDS]
        if rows > 2 * len(words):
            raise ValueError(f"it names {len(words)} tokens, and has embeddings for {rows}")
        file.fields[_WORDS] = words[:rows] + [f"[PAD{i}]" for i in range(len(words), rows)]


def _expert_widths(file: _File) -> None:
    for kind, key in (("exps", "expert"), ("shexp", "expert_shared")):
        if down := file.entries.get(f"blk.0.ffn_down_{kind}.weight"):
            file.default({f"{key}_feed_forward_length": down.shape[-1]})


def _llama(file: _File) -> None:
    """Many generations share the name, and their vocabularies tell them apart."""
    words = set(file.fields.get(_WORDS, ()))
    if {"<|start_header_id|>", "<|eot_id|>"} <= words:
        file.default({_PRE: "llama-bpe", _BASE: 5e5})
    elif file.fields.get("tokenizer.ggml.model") == "llama" and "[INST]" not in words:
        file.default({_BASE: 1e4})  # Llama 1 and 2, from before files had the key.
    elif "[INST]" in words:
        file.default({_PRE: "tekken"})


def _phi3(file: _File) -> None:
    """Its markers swallow the white space after them, which no file has a key for."""
    name = str(file.fields.get("general.name")).lower().replace("-", "")
    is_phi3 = file.fields["general.architecture"] == "phi3" or "phi3" in name
    if is_phi3 and file.fields.get("tokenizer.ggml.model") == "llama":  # Else it is Phi-4.
        file.default({_BASE: 1e4, "tokenizer.ggml.strip_after_markers": True})


def _gemma3_from_ollama(file: _File) -> None:
    fields = file.fields
    marks = {"rope.global.freq_base", "rope.local.freq_base", "tokenizer.ggml.add_padding_token"}
    if not (file.has_vision or fields.keys() & marks or {_BASE, _EPSILON} - fields.keys()):
        return
    file.default({_TEMPLATE: plain_templates.GEMMA3})
    layers, context = fields["block_count"], fields["context_length"]
    if not 0 < fields.get("attention.sliding_window", 0) < context:  # Not one of Google's.
        return
    if layers == 26:  # The 1B, to which it gave Gemma 2's cap.
        fields.pop("final_logit_softcapping", None)
    elif layers in (34, 48, 62) or context >= 131072:  # The 4B, 12B and 27B.
        file.default({"rope.scaling.factor": 8.0})


def _gemma4(file: _File) -> None:
    fields = file.fields
    fields["tokenizer.ggml.add_bos_token"] = True  # It needs one, whatever the file says.
    if fields.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in fields:
        fields["tokenizer.ggml.model"] = "gemma4"  # Ollama's.
        is_large = not fields.get("embedding_length_per_layer_input")  # Neither E2B nor E4B.
        file.default({_TEMPLATE: plain_templates.gemma4(empty_thought=is_large)})
    if heads := fields.get("attention.global_head_count_kv"):
        local, pattern = fields["attention.head_count_kv"], "attention.sliding_window_pattern"
        if not isinstance(local, list):
            fields["attention.head_count_kv"] = [local if s else heads for s in fields[pattern]]


def _drop_unused_kv(file: _File) -> None:
    """The last layers read an earlier one's keys and values, and may still hold their own."""
    if not (shared := file.fields.get("attention.shared_kv_layers")):
        return
    first = file.fields["block_count"] - shared
    for name in [name for name in file.entries if name.startswith("blk.")]:
        _, layer, kind = name.split(".")[:3]
        if int(layer) >= first and kind in ("attn_k", "attn_v", "attn_k_norm"):
            del file.entries[name]
        elif int(layer) >= first and kind == "attn_qkv":  # The queries are its first rows.
            joined, output = file.entries.pop(name), file.entries[f"blk.{layer}.attn_output.weight"]
            shape = [min(joined.shape[0], output.shape[-1]), *joined.shape[1:]]
            file.entries[f"blk.{layer}.attn_q.weight"] = joined._replace(shape=shape)


def _mistral3(file: _File) -> None:
    file.default({_PRE: "tekken", _EPSILON: 1e-5})
    if file.has_vision:
        file.default({_TEMPLATE: plain_templates.MISTRAL3})


def _qwen3_5(file: _File) -> None:
    if isinstance(heads := file.fields.get("attention.head_count_kv"), list) and 0 in heads:
        file.default({"attention.recurrent_layers": [not count for count in heads]})
    if head_dim := file.fields.get("attention.key_length"):
        file.default({"rope.dimension_count": head_dim // 4})


def _granite_hybrid(file: _File) -> None:
    """Without experts, the converter gives the shared MLP the names of a plain one."""
    file.rename(r"(ffn_(gate|up|down))\.", r"\1_shexp.")


def _gpt_oss(file: _File) -> None:
    """No file says that its YaRN has no rounding, and Ollama's do not say that it has YaRN."""
    if "blk.0.ffn_gate_up_exps.weight" in file.entries and "blk.0.attn_sinks" in file.entries:
        raise ValueError("it is in Ollama's first form, whose experts differ; pull it again")
    file.default({_PRE: "gpt-4o", _TEMPLATE: plain_templates.HARMONY})
    file.default({"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False})
    file.rename(r"attn_out\.", "attn_output.")
    file.rename(r"attn_sinks$", "attn_sinks.weight")
    file.rename(r"ffn_norm\.", "post_attention_norm.")


def _lfm2(file: _File) -> None:
    """Ollama's have the usual name for the last norm, and may overstate the MLP's width."""
    file.default({_PRE: "lfm2"})
    file.rename(r"^output_norm\.", "token_embd_norm.")
    if gate := file.entries.get("blk.0.ffn_gate.weight"):
        file.fields["feed_forward_length"] = gate.shape[0]


def _nemotron_h(file: _File) -> None:
    """The converter may take a dense model for one with experts, and then lists no MLP's width."""
    file.default({_EPSILON: file.fields.get("attention.layer_norm_epsilon", 1e-5)})
    file.default({_PRE: "pixtral", "rope.scaling.finetuned": False})  # That is, it has no RoPE.
    file.rename(r"ffn_latent_in\.", "ffn_latent_down.")
    file.rename(r"ffn_latent_out\.", "ffn_latent_up.")
    for name in (name for name in file.entries if name.endswith("ffn_latent_down.weight")):
        file.default({"moe_latent_size": file.entries[name].shape[0]})
    layers = min(file.fields["block_count"], len(file.entries))
    ups = [file.entries.get(f"blk.{i}.ffn_up.weight") for i in range(layers)]
    if any(ups):
        file.fields["feed_forward_length"] = [up.shape[0] if up else 0 for up in ups]
        file.fields["expert_count"] = 0


_GEMMA = _defaults(
    {
        _BASE: 1e6,
        _EPSILON: 1e-6,
        "rope.freq_base_swa": 1e4,
        "tokenizer.ggml.add_space_prefix": False,
    }
)
_QWEN = _defaults({_PRE: "qwen2", _EPSILON: 1e-6})
_QWEN3_5 = _defaults({_PRE: "qwen35", _EPSILON: 1e-6, _BASE: 1e7})
# By GGUF's name for the family, in the order that they are made.
_MENDS: dict[str, tuple[_Mend, ...]] = {
    "gemma3": (_gemma3_from_ollama, _GEMMA),
    "gemma4": (_gemma4, _drop_unused_kv, _GEMMA),
    "gemma4-assistant": (_gemma4, _GEMMA),
    "gpt-oss": (_gpt_oss, _expert_widths),
    "granitehybrid": (_granite_hybrid,),
    "lfm2": (_lfm2,),
    "lfm2moe": (_lfm2,),
    "llama": (_llama, _phi3),
    "mistral3": (_mistral3,),
    "nemotron_h": (_nemotron_h,),
    "nemotron_h_moe": (_nemotron_h,),
    "olmo2": (_defaults({_PRE: "dbrx"}),),
    "phi3": (_phi3,),
    "qwen2": (_QWEN,),
    "qwen2vl": (_QWEN,),
    "qwen3": (_QWEN,),
    "qwen3moe": (_QWEN, _expert_widths),
    "qwen3next": (_QWEN, _qwen3_5, _expert_widths),
    "qwen3vl": (_QWEN,),
    "qwen3vlmoe": (_QWEN, _expert_widths),
    "qwen35": (_QWEN3_5, _qwen3_5),
    "qwen35moe": (_QWEN3_5, _qwen3_5, _expert_widths),
}

"""A GGUF model as a source. Once it has been described, opening it again needs no torch."""

import copy
from collections.abc import Container
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError, first_line
from specrouter.memo import Memo, stamps
from specrouter.models.architecture import from_json, to_json
from specrouter.models.families.known import describe
from specrouter.models.families.rope import lengthen
from specrouter.models.sources.gguf import conversion, locating
from specrouter.models.sources.gguf.families import FACTORS
from specrouter.models.sources.gguf.header import Entry, read_header
from specrouter.models.sources.gguf.mends import mended
from specrouter.models.sources.gguf.settings import settings_of
from specrouter.models.sources.gguf.tensors import renamed, row_bytes, with_scales
from specrouter.models.sources.gguf.vocabulary import describe_tokenizer
from specrouter.models.sources.source import FLOATS, IsHead, Source, Tensor, sampled_digest

_HEADS = ("dflash", "eagle3", "gemma4-assistant")
_PREDICTION = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


class Gguf(Source):
    def __init__(
        self, name: str, memo: Memo, context: int | None = None, hub_kernels: bool = False
    ) -> None:
        """`context` is the one that the user asked for."""
        self._context = context
        self.name = name
        self.hub_kernels = hub_kernels
        self._parts = locating.fetch(name)
        self._known = memo.recall("gguf", stamps(self._parts), lambda: _describe(name, self._parts))
        self._list_tensors(self._known["entries"])
        self.architecture = from_json(self._known["architecture"])
        if self.architecture.context_cause and (context or 0) > self.architecture.context:
            self.architecture = describe(name, self.config)

    @cached_property
    def config(self) -> Any:
        config = _config(self._known["settings"])
        lengthen(config, self._context)
        return config

    @cached_property
    def tokenizer(self) -> Any:
        from transformers.tokenization_utils_tokenizers import TokenizersBackend

        words = self._known["tokenizer"]
        # Given an object, transformers would copy it by parsing it again, with the GIL held.
        with TemporaryDirectory() as folder:
            (file := Path(folder, "tokenizer.json")).write_text(words.pop("json"), encoding="utf-8")
            return TokenizersBackend(tokenizer_file=str(file), **words["arguments"])

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._token_ids(self._known["tokenizer"]["ends"])

    @property
    def sampling(self) -> dict[str, Any]:
        names = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
        return {names.get(name, name): value for name, value in self._known["sampling"].items()}

    @cached_property
    def fingerprint(self) -> str:
        return sampled_digest(ascii(self._known["settings"]).encode(), self._parts)

    def rows(self, name: str, types: Container[str]) -> NDArray[np.uint8]:
        dtype, stored = self.tensor(name).dtype, self._stored(name, slice(None))
        return stored if dtype in types else _widened(stored, dtype).view(np.uint8)

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        tensor = self.tensor(name)
        wide = _widened(self._stored(name, rows), tensor.dtype).reshape(-1, *tensor.shape[1:])
        with np.errstate(all="ignore"):
            if tensor.scale != 1:
                wide *= np.float32(tensor.scale)
            return conversion.restored(self.architecture, name, wide)

    def prediction_layer(self) -> Source | None:
        if not self._known["prediction"]:
            return None
        part = self.with_one_layer()
        part._list_tensors(self._known["prediction"])
        return part

    def _list_tensors(self, entries: dict[str, Any]) -> None:
        self._entries = {key: Entry(*entry) for key, entry in entries.items()}
        self.tensors = {
            key: Tensor(
                self._parts[entry.part], entry.dtype, entry.shape, _bits(entry), *entry.scales
            )
            for key, entry in self._entries.items()
        }
        self.in_blocks = not FLOATS.keys() >= set(self.types)

    def _stored(self, name: str, rows: slice) -> NDArray[np.uint8]:
        entry = self._entries[name]
        if entry.rows:
            whole = entry._replace(shape=[max(entry.rows) + 1, *entry.shape[1:]])
            return _mapped(self._parts, whole).take(entry.rows[rows], axis=0)
        order = conversion.row_order(self.architecture, name, entry.shape[0])
        return _mapped(self._parts, entry)[rows if order is None else order[rows]]


def _bits(entry: Entry) -> float:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
    return 8 * size / weights


def _mapped(parts: list[Path], entry: Entry) -> NDArray[np.uint8]:
    shape = entry.shape[0], row_bytes(entry)
    return np.asarray(np.memmap(parts[entry.part], np.uint8, "r", entry.offset, shape))


def _widened(stored: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):  # Whoever runs the model reports NaN.
        return np.array(gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype]), np.float32)


def numbers_of(parts: list[Path], entry: Entry) -> list[float]:
    return list(_widened(_mapped(parts, entry), entry.dtype).ravel().tolist())


def is_a_head(metadata: dict[str, Any], entries: dict[str, Entry]) -> bool:
    names = "".join(entries)
    only_predicts = ".nextn." in names and "blk.0." not in names
    return only_predicts or metadata.get("general.architecture") in _HEADS


def _describe(name: str, parts: list[Path]) -> dict[str, Any]:
    (metadata, entries), numbers = read_header(parts), partial(numbers_of, parts)
    if is_a_head(metadata, entries):
        raise IsHead(name)
    try:
        metadata, entries = mended(metadata, entries)
        entries = with_scales(metadata["general.architecture"], entries, numbers)
        factors = {key: numbers(entry) for key, entry in entries.items() if key in FACTORS}
        settings = settings_of(metadata, entries, factors)
        config = _config(settings)
        family = metadata["general.architecture"]
        # Any layers after the model's own are for predicting further tokens.
        later = range(config.num_hidden_layers, min(metadata["block_count"], len(entries)))
        blocks = tuple(f"blk.{layer}." for layer in later)
        trunk = {key: entry for key, entry in entries.items() if not key.startswith(blocks)}
        return {
            "settings": settings,
            "entries": renamed(family, config, trunk),
            "prediction": prediction_entries(family, settings, entries, config.num_hidden_layers),
            "architecture": to_json(describe(name, config)),
            "tokenizer": describe_tokenizer(metadata),
            "sampling": {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}
            | {
                key.rpartition(".")[2]: round(value, 6)  # It is stored in 32 bits.
                for key, value in metadata.items()
                if key.startswith("general.sampling.") and isinstance(value, int | float)
            },
        }
    except KeyError as error:
        raise SetupError(f"cannot run {name}: its metadata lacks {error}") from error
    except Exception as error:
        raise SetupError(f"cannot run {name}: {first_line(error)[:300]}") from error


def prediction_entries(
    family: str, settings: dict[str, Any], entries: dict[str, Entry], layers: int
) -> dict[str, Entry]:
    """Those of the layer after the model's last, if it is whole. The model runs without it."""
    block = f"blk.{layers}."
    stored = {n.replace(block, "blk.0."): e for n, e in entries.items() if n.startswith(block)}
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "tie_word_embeddings": True}
    try:
        found = {
            f"model.{ours}.weight": stored[f"blk.0.nextn.{theirs}.weight"]
            for ours, theirs in _PREDICTION.items()
        }
        stored = {name: entry for name, entry in stored.items() if ".nextn." not in name}
        stored |= {name: entries[name] for name in ("token_embd.weight", "output_norm.weight")}
        layer = renamed(family, _config(settings | one), stored)
    except (KeyError, ValueError):
        return {}
    return found | {name: entry for name, entry in layer.items() if ".layers." in name}


def _config(settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(settings))

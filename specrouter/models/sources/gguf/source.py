"""A GGUF model as a source. Once it has been described, opening it again needs no torch."""

import copy
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError, first_line
from specrouter.memo import Memo, stamps
from specrouter.models.architecture import Architecture
from specrouter.models.families.known import describe
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.gguf.header import Entry, read_header
from specrouter.models.sources.gguf.layers import ROPE_FACTORS, renamed, settings_of
from specrouter.models.sources.gguf.vocabulary import describe_tokenizer
from specrouter.models.sources.source import FLOATS, Source, Tensor, sampled_digest


class Gguf(Source):
    def __init__(self, name: str, memo: Memo) -> None:
        self.name = name
        self._parts = locating.fetch(name)
        self._known = memo.recall("gguf", stamps(self._parts), lambda: _describe(name, self._parts))
        self._entries = {key: Entry(*entry) for key, entry in self._known["entries"].items()}
        self.tensors = {
            key: Tensor(self._parts[entry.part], entry.dtype, entry.shape)
            for key, entry in self._entries.items()
        }
        self.in_blocks = not FLOATS.keys() >= set(self.types)
        self.architecture = Architecture.from_dict(self._known["architecture"])
        if ROPE_FACTORS in self.tensors:
            self.architecture = _slowed(self.architecture, self.floats(ROPE_FACTORS))

    @cached_property
    def config(self) -> Any:
        return _config(self._known["settings"])

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer
        from transformers.tokenization_utils_tokenizers import TokenizersBackend

        words = self._known["tokenizer"]
        inner = Tokenizer.from_str(words.pop("json"))
        return TokenizersBackend(tokenizer_object=inner, **words["arguments"])

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self._known["tokenizer"]["ends"])

    @cached_property
    def fingerprint(self) -> str:
        return sampled_digest(ascii(self._known["settings"]).encode(), self._parts)

    def rows(self, name: str) -> NDArray[np.uint8]:
        """Mapped, not read. A row of a vector is one number."""
        tensor = self.tensor(name)
        kind, (count, *rest) = gguf.GGMLQuantizationType[tensor.dtype], tensor.shape
        shape = (count, *gguf.quant_shape_to_byte_shape(rest or [1], kind))
        stored = np.memmap(tensor.file, np.uint8, "r", self._entries[name].offset, shape)
        if self.architecture.family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # The file puts the two dimensions that rotate together side by side.
            half = self.architecture.layers[0].mixer.head_dim // 2
            return np.asarray(stored).reshape(-1, half, 2, shape[1]).swapaxes(1, 2).reshape(shape)
        return np.asarray(stored)

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        tensor = self.tensor(name)
        with np.errstate(all="ignore"):  # Whoever runs the model reports NaN.
            wide = gguf.dequantize(self.rows(name)[rows], gguf.GGMLQuantizationType[tensor.dtype])
        return np.array(wide, np.float32).reshape(-1, *tensor.shape[1:])

    def pretrained(self, **options: Any) -> Any:
        import torch
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        options.setdefault("config", self.config)
        dtype = getattr(torch, str(options["dtype"]).removeprefix("torch."))
        places = options["device_map"] if isinstance(options.get("device_map"), dict) else {}

        def device_of(name: str) -> str:
            """Each goes to its device at once: the host may not hold them all."""
            own = (place for start, place in places.items() if f"{name}.".startswith(f"{start}."))
            return str(next(own, places.get("", "cpu")))

        weights = {
            name: torch.from_numpy(self.floats(name)).to(device_of(name), dtype)
            for name in self.tensors
            if name != ROPE_FACTORS
        }
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        loaded = kind.from_pretrained(None, state_dict=weights, **options)
        self._set_rope(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    def skeleton(self) -> Any:
        return self._set_rope(super().skeleton())

    def _set_rope(self, model: Any) -> Any:
        """A config cannot hold the file's divisors."""
        if ROPE_FACTORS in self.tensors:
            frequencies = model.model.rotary_emb.inv_freq
            frequencies /= frequencies.new_tensor(self.floats(ROPE_FACTORS))
        return model


def _describe(name: str, parts: list[Path]) -> dict[str, Any]:
    metadata, entries = read_header(parts)
    try:
        settings = settings_of(metadata, entries)
        return {
            "settings": settings,
            "entries": renamed(settings, entries),
            "architecture": asdict(describe(name, _config(settings))),
            "tokenizer": describe_tokenizer(metadata),
        }
    except KeyError as error:
        raise SetupError(f"cannot run {name}: its metadata lacks {error}") from error
    except Exception as error:
        raise SetupError(f"cannot run {name}: {first_line(error)[:300]}") from error


def _config(settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(settings))


def _slowed(architecture: Architecture, divisors: NDArray[np.float32]) -> Architecture:
    mixer = architecture.layers[0].mixer
    assert mixer.rope
    with np.errstate(all="ignore"):
        frequencies = tuple((np.array(mixer.rope.frequencies) / divisors).tolist())
    mixer = replace(mixer, rope=replace(mixer.rope, frequencies=frequencies))
    return replace(architecture, layers=tuple(replace(x, mixer=mixer) for x in architecture.layers))

"""A Hugging Face model: a config, a tokenizer and safetensors, in a folder or on the hub."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError, first_line
from specrouter.models.architecture import Experts
from specrouter.models.families.known import describe
from specrouter.models.families.rope import lengthen
from specrouter.models.sources import hub
from specrouter.models.sources.source import WIDENABLE, Download, Source, Tensor, sampled_digest
from specrouter.models.sources.text_model import (
    PREFIXES,
    prediction_tensors,
    text_config,
    text_tensors,
)


class _Place(NamedTuple):
    """Where a tensor is stored. A checkpoint may stack its experts."""

    name: str
    expert: int | None = None
    outputs: slice = slice(None)
    transposed: bool = False


class Safetensors(Source):
    def __init__(self, name: str, context: int | None = None) -> None:
        """`context` is the one that the user asked for."""
        self.name = name
        self._context = context
        self._places: dict[str, _Place] = {}
        self.folder = hub.fetch_folder(name)  # A model may be refused before its weights come.
        if not (self.folder / "config.json").is_file():
            raise SetupError(
                f"{name} has no config.json; name a Hugging Face model's folder, a GGUF file, "
                "or a repository of those with its type, as in owner/repo:Q4_K_M"
            )
        try:
            self.architecture = describe(name, self.config)
            self.quantised = self._method()
            for path in sorted(weight_files(self.folder)):
                if not path.is_file():
                    hub.fetch_file(name, path, self.folder)
            self.tensors = self._list_tensors(weight_files(self.folder), text_tensors)
            if not self.quantised:
                self._unstack_experts()
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"cannot read {name} as a model: {first_line(error)}") from error
        if any(tensor.endswith("lm_head.weight") for tensor in self.tensors):
            self.architecture = replace(self.architecture, tied=False)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        names = ("tokenizer.json", "vocab.json", "tokenizer.model")
        if not any((self.folder / name).is_file() for name in names):
            raise SetupError(f"{self.name} has no tokenizer; put its tokenizer.json beside it")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            processors = self.folder / "chat_template.json"
            if not tokenizer.chat_template and processors.is_file():
                tokenizer.chat_template = json.loads(processors.read_bytes())["chat_template"]
            return tokenizer
        except Exception as error:
            cause = first_line(error)
            raise SetupError(f"cannot read the tokenizer of {self.name}: {cause}") from error

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        from transformers import GenerationConfig

        named = [self.tokenizer, self.config.get_text_config()]
        with suppress(OSError, ValueError):
            named.append(GenerationConfig.from_pretrained(self.folder))
        given = (getattr(each, "eos_token_id", None) for each in named)
        found = [token for ids in given for token in (ids if isinstance(ids, list) else [ids])]
        size = self.architecture.vocabulary
        return frozenset(token for token in found if token is not None and token < size)

    @property
    def sampling(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.folder / "generation_config.json").read_bytes()))
        return {}

    @cached_property
    def fingerprint(self) -> str:
        return sampled_digest((self.folder / "config.json").read_bytes(), self.files)

    @cached_property
    def config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        written = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        if (kind := written.get("model_type")) not in CONFIG_MAPPING:
            own = "needs its own Python code, which is never run"
            cause = own if "auto_map" in written else f"is of the unknown type {kind!r:.40}"
            raise SetupError(
                f"{self.name} {cause}; upgrade transformers, or choose a model that it supports"
            )
        config = text_config(AutoConfig.from_pretrained(self.folder, trust_remote_code=False))
        lengthen(config, self._context)
        return config

    def rows(self, name: str) -> NDArray[np.uint8]:
        import torch

        return np.asarray(self._read(name, slice(None)).view(torch.uint8))

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return np.asarray(self._read(name, rows).float())

    def prediction_layer(self) -> Source | None:
        part = self._with_one_layer()
        part.tensors = part._list_tensors(weight_files(self.folder), prediction_tensors)
        part._unstack_experts()
        return part if part.tensors else None

    def pretrained(self, **options: Any) -> Any:
        from transformers import AutoModelForCausalLM

        if any(place.transposed for place in self._places.values()):
            return super().pretrained(**options)
        options.setdefault("config", self.config)
        if self.config.get_text_config() is self.config:
            options["key_mapping"] = PREFIXES
        return AutoModelForCausalLM.from_pretrained(self.folder, use_safetensors=True, **options)

    def _method(self) -> str:
        """Of the checkpoint's quantisation, once it is known that transformers can run it."""
        settings = getattr(self.config, "quantization_config", None)
        if not settings:
            return ""
        from transformers.quantizers.auto import AutoHfQuantizer

        method = str(settings.get("quant_method", "bitsandbytes"))
        try:
            if method not in WIDENABLE:
                quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
                quantizer.validate_environment(device_map=None, weights_only=True)
        except (ImportError, ValueError, RuntimeError) as error:
            cause = first_line(error)
            raise SetupError(f"cannot run the {method} weights of {self.name}: {cause}") from error
        return method

    def _read(self, name: str, rows: slice) -> Any:
        from safetensors import safe_open

        # Opened for each tensor, so that the file's pages never pile up in this process.
        with safe_open(self.tensor(name).file, "pt") as file:
            stored, expert, outputs, transposed = self._places[name]
            whole = file.get_slice(stored)
            if expert is None:
                return whole[rows]
            own = whole[expert, :, outputs].T if transposed else whole[expert, outputs]
            return own[rows].contiguous()

    def _list_tensors(
        self, files: Collection[Path], names: Callable[[Collection[str]], dict[str, str]]
    ) -> dict[str, Tensor]:
        """`names` gives the checkpoint's name for each of ours."""
        from safetensors import safe_open

        tensors = {}
        for path in files:
            if not path.is_file():
                raise SetupError(
                    f"{self.name} has no {path.name}, and pickled weights are never loaded; "
                    "use a checkpoint in safetensors"
                )
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    part = file.get_slice(name)
                    tensors[name] = Tensor(path, part.get_dtype(), part.get_shape())
        self._places = {name: _Place(stored) for name, stored in names(tensors).items()}
        return {name: tensors[place.name] for name, place in self._places.items()}

    def _unstack_experts(self) -> None:
        width = self.architecture.width
        for index, layer in enumerate(self.architecture.layers):
            for part in (part for part in layer.parts if isinstance(part, Experts)):
                module, inner = f"model.layers.{index}.{part.each.module}", part.each.inner
                if f"{module}.down_proj" in self.tensors:
                    turned = self.tensor(f"{module}.gate_up_proj").shape[1:] != [2 * inner, width]
                    self._unstack(module, ("gate", "up"), [part.count, inner, width], turned)
                    self._unstack(module, ("down",), [part.count, width, inner], turned)

    def _unstack(self, module: str, kinds: tuple[str, ...], shape: list[int], turned: bool) -> None:
        name, (count, outputs, inputs) = f"{module}.{'_'.join(kinds)}_proj", shape
        stack, stored = self.tensors.pop(name), self._places.pop(name).name
        expected = [count, *[len(kinds) * outputs, inputs][:: -1 if turned else 1]]
        if stack.shape != expected:
            raise ValueError(f"its tensor {stored} is {stack.shape}, and should be {expected}")
        for expert in range(count):
            for place, kind in enumerate(kinds):
                own = f"{module}.{expert}.{kind}_proj.weight"
                rows = slice(place * outputs, (place + 1) * outputs)
                self.tensors[own] = replace(stack, shape=[outputs, inputs])
                self._places[own] = _Place(stored, expert, rows, turned)


def weight_files(folder: Path) -> set[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return {folder / "model.safetensors"}
    names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
    return {folder / name for name in names}


def download_of(name: str) -> Download:
    folder = hub.fetch_folder(name)
    with suppress(OSError, ValueError, KeyError, AttributeError):  # Opening it will say why.
        files = weight_files(folder)
        if not all(path.is_file() for path in files):
            size = sum(hub.size_of(name, path, folder) for path in files)
            config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
            narrow = config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16")
            return Download(size, size / (2 if narrow else 4))
    return Download()

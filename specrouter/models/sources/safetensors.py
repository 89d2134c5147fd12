"""A Hugging Face model: a config, a tokenizer and safetensors, in a folder or on the hub."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError, first_line
from specrouter.models.families.known import describe
from specrouter.models.sources import hub
from specrouter.models.sources.source import Download, Source, Tensor, sampled_digest


class Safetensors(Source):
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = hub.fetch_folder(name)  # A model may be refused before its weights come.
        if not (self.folder / "config.json").is_file():
            raise SetupError(
                f"{name} has no config.json; name a Hugging Face model's folder, a GGUF file, "
                "or a repository of those with its type, as in owner/repo:Q4_K_M"
            )
        try:
            self.architecture = describe(name, self.config)
            self.quantised = bool(getattr(self.config, "quantization_config", None))
            for path in sorted(_weight_files(self.folder)):
                if not path.is_file():
                    hub.fetch_file(name, path, self.folder)
            self.tensors = self._list_tensors()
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
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            cause = first_line(error)
            raise SetupError(f"cannot read the tokenizer of {self.name}: {cause}") from error

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        from transformers import GenerationConfig

        try:
            ids = GenerationConfig.from_pretrained(self.folder).eos_token_id
        except (OSError, ValueError):
            ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        found = [*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id]
        size = self.architecture.vocabulary
        return frozenset(token for token in found if token is not None and token < size)

    @cached_property
    def fingerprint(self) -> str:
        return sampled_digest((self.folder / "config.json").read_bytes(), self.files)

    @cached_property
    def config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        written = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        if "auto_map" in written and written.get("model_type") not in CONFIG_MAPPING:
            raise SetupError(
                f"{self.name} needs its own Python code, which is never run; upgrade "
                "transformers, or choose a model that it supports"
            )
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def rows(self, name: str) -> NDArray[np.uint8]:
        import torch

        return np.asarray(self._read(name, slice(None)).view(torch.uint8))

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return np.asarray(self._read(name, rows).float())

    def pretrained(self, **options: Any) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.folder, use_safetensors=True, **options)

    def _read(self, name: str, rows: slice) -> Any:
        from safetensors import safe_open

        # Opened for each tensor, so that the file's pages never pile up in this process.
        with safe_open(self.tensor(name).file, "pt") as file:
            return file.get_slice(name)[rows]

    def _list_tensors(self) -> dict[str, Tensor]:
        from safetensors import safe_open

        tensors = {}
        for path in _weight_files(self.folder):
            if not path.is_file():
                raise SetupError(
                    f"{self.name} has no {path.name}, and pickled weights are never loaded; "
                    "use a checkpoint in safetensors"
                )
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    part = file.get_slice(name)
                    tensors[name] = Tensor(path, part.get_dtype(), part.get_shape())
        return tensors


def _weight_files(folder: Path) -> set[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return {folder / "model.safetensors"}
    names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
    return {folder / name for name in names}


def download_of(name: str) -> Download:
    folder = hub.fetch_folder(name)
    with suppress(OSError, ValueError, KeyError, AttributeError):  # Opening it will say why.
        files = _weight_files(folder)
        if not all(path.is_file() for path in files):
            size = sum(hub.size_of(name, path, folder) for path in files)
            config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
            narrow = config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16")
            return Download(size, size / (2 if narrow else 4))
    return Download()

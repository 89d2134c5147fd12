"""A Hugging Face model: a config, a tokenizer and safetensors, in a folder or on the hub."""

import json
import math
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError, first_line
from specrouter.models.families.known import describe
from specrouter.models.families.rope import lengthen
from specrouter.models.sources import hub
from specrouter.models.sources.end_tokens import usual_ends
from specrouter.models.sources.places import MXFP4, Place, Splitter
from specrouter.models.sources.quantisers import checked_method
from specrouter.models.sources.source import (
    INTERLEAVING,
    Download,
    Source,
    Tensor,
    sampled_digest,
    shapes_of,
)
from specrouter.models.sources.text_model import (
    PREFIXES,
    prediction_tensors,
    text_config,
    text_tensors,
)
from specrouter.models.sources.unfinished import check_finished

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


class Safetensors(Source):
    def __init__(self, name: str, context: int | None = None, hub_kernels: bool = False) -> None:
        """`context` is the one that the user asked for."""
        self.name = name
        self.hub_kernels = hub_kernels
        self._context = context
        self._places: dict[str, Place] = {}
        self.folder = hub.fetch_folder(name)  # A model may be refused before its weights come.
        if (self.folder / "adapter_config.json").is_file():
            raise SetupError(
                f"{name} holds a LoRA adapter (adapter_config.json), which cannot be applied; "
                "merge it with PEFT's merge_and_unload() and save_pretrained(), and give the result"
            )
        if not (self.folder / "config.json").is_file():
            raise SetupError(
                f"{name} has no config.json and no GGUF file; name a model's folder or file"
            )
        try:
            for path in filter(Path.is_file, weight_files(self.folder)):
                _check_whole(path)  # Before the seconds that transformers takes to import.
            self.architecture = describe(name, self.config)
            self.quantised = checked_method(name, self.config, hub_kernels)
            self.tensors = self._list_tensors(self._fetch_weights(), text_tensors)
            if self.quantised in ("", "mxfp4"):
                self._take_apart()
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
        listed = (self._token_ids(getattr(each, "eos_token_id", None)) for each in named)
        added = self.tokenizer.added_tokens_decoder
        ids = {each.content: token for token, each in added.items()}
        ends = usual_ends(ids, [each.content for each in added.values() if each.special])
        return self._token_ids([ids[word] for word in ends]).union(*listed)

    @cached_property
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
            custom = "needs its own Python code, which is never run"
            cause = custom if "auto_map" in written else f"is of the unknown type {kind!r:.40}"
            raise SetupError(
                f"{self.name} {cause}; upgrade transformers, or choose a model that it supports"
            )
        config = text_config(AutoConfig.from_pretrained(self.folder, trust_remote_code=False))
        # A config may name kernels on the hub as these, which transformers would fetch and run.
        config._attn_implementation = config._experts_implementation = None
        lengthen(config, self._context)
        return config

    def rows(self, name: str, types: Container[str]) -> NDArray[np.uint8]:
        return self._place(name).stored_bytes()

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return self._place(name).floats(rows)

    def prediction_layer(self) -> Source | None:
        part = self.with_one_layer()
        part.tensors = part._list_tensors(weight_files(self.folder), prediction_tensors)
        part._take_apart()
        return part if part.tensors else None

    def pretrained(self, **options: Any) -> Any:
        from transformers import AutoModelForCausalLM

        turned = any(place.transposed for place in self._places.values())
        if turned and self.architecture.family != INTERLEAVING:  # Its own way round.
            return super().pretrained(**options)
        options.setdefault("config", self.config)
        if self.config.get_text_config() is self.config:
            options["key_mapping"] = PREFIXES
        options |= {"use_kernels": self.hub_kernels, "trust_remote_code": False}
        return AutoModelForCausalLM.from_pretrained(self.folder, use_safetensors=True, **options)

    def check_shapes(self) -> None:
        """The native executor would take its sizes from the tensors, and transformers name none."""
        try:
            expected = {} if self.quantised else shapes_of(self.config)
        except Exception as error:
            raise SetupError(f"cannot read {self.name} as a model: {first_line(error)}") from error
        for name, shape in expected.items():
            stored = self.tensors[name].shape if name in self.tensors else shape
            if math.prod(stored) != math.prod(shape):
                raise SetupError(
                    f"{self.name} does not match its config.json: its tensor {name} is {stored}, "
                    f"and should be {shape}"
                )

    def _fetch_weights(self) -> set[Path]:
        """An index may be left over from before the shards were joined."""
        for wanted in (weight_files(self.folder), {self.folder / _SINGLE_FILE}):
            for path in sorted(wanted):
                if not path.is_file():
                    hub.fetch_file(self.name, path, self.folder)
            if all(map(Path.is_file, wanted)):
                break
        return weight_files(self.folder)

    def _place(self, name: str) -> Place:
        self.tensor(name)  # It says what is missing.
        return self._places[name]

    def _list_tensors(
        self, files: Collection[Path], names: Callable[[Collection[str]], dict[str, str]]
    ) -> dict[str, Tensor]:
        """`names` gives the checkpoint's name for each of ours."""
        from safetensors import safe_open

        tensors = {}
        for path in sorted(files):
            if not path.is_file() and path.name != _SINGLE_FILE and (self.folder / _INDEX).exists():
                raise SetupError(
                    f"{self.name} lacks {path.name}, which its {_INDEX} lists; download it again"
                )
            if not path.is_file():
                raise SetupError(
                    f"{self.name} has no {path.name}, and pickled weights are never loaded; "
                    "use a checkpoint in safetensors"
                )
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    part = file.get_slice(name)
                    tensors[name] = Tensor(path, part.get_dtype(), part.get_shape())
        self._places = {
            n: Place(tensors[stored].file, stored) for n, stored in names(tensors).items()
        }
        return {name: tensors[place.name] for name, place in self._places.items()}

    def _take_apart(self) -> None:
        Splitter(self.tensors, self._places).split(self.architecture, self.config)
        self.in_blocks = MXFP4 in self.types


def weight_files(folder: Path) -> set[Path]:
    """As in transformers, a single file counts before an index of shards."""
    index = folder / _INDEX
    if (folder / _SINGLE_FILE).is_file() or not index.is_file():
        return {folder / _SINGLE_FILE}
    names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
    return {folder / name for name in names}


def _check_whole(path: Path) -> None:
    with path.open("rb") as file:
        size, length = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if not 0 < size <= min(length - 8, _MOST_HEADER_BYTES):
            raise SetupError(f"{path} is cut short, or is not safetensors; download it again")
        tensors = json.loads(file.read(size))
    tensors.pop("__metadata__", None)
    offsets = {name: tensor["data_offsets"] for name, tensor in tensors.items()}
    check_finished(path, {n: (8 + size + a, 8 + size + b) for n, (a, b) in offsets.items()})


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

"""A model's files: fetched from the hub or found in a folder, and described before loading."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError, first_line

_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str  # As safetensors spells it: BF16, F16, F32, ...
    shape: list[int]


class Checkpoint:
    def __init__(self, source: str) -> None:
        from transformers import AutoConfig

        self.source = source
        self.folder = _fetch(source)
        if not (self.folder / "config.json").is_file():
            raise SetupError(f"{source} has no config.json; name a Hugging Face model's folder")
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.config: Any = config.get_text_config()
            self.vocabulary: int = self.config.vocab_size
            self.layers: int = self.config.num_hidden_layers
            self.heads: int = self.config.num_attention_heads
            self.kv_heads: int = getattr(self.config, "num_key_value_heads", None) or self.heads
            self.head_dim: int = (
                getattr(self.config, "head_dim", None) or self.config.hidden_size // self.heads
            )
            self.context: int = self.config.max_position_embeddings
            self.tensors = self._list_tensors()
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"cannot read {source} as a model: {first_line(error)}") from error

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def bytes_per_parameter(self) -> int:
        largest = max(self.tensors.values(), key=lambda tensor: math.prod(tensor.shape))
        return 4 if largest.dtype == "F32" else 2

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        names = ("tokenizer.json", "vocab.json", "tokenizer.model")
        if not any((self.folder / name).is_file() for name in names):
            raise SetupError(f"{self.source} has no tokenizer; put its tokenizer.json beside it")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            cause = first_line(error)
            raise SetupError(f"cannot read the tokenizer of {self.source}: {cause}") from error

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        from transformers import GenerationConfig

        try:
            ids = GenerationConfig.from_pretrained(self.folder).eos_token_id
        except (OSError, ValueError):
            ids = getattr(self.config, "eos_token_id", None)
        found = [*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id]
        return frozenset(token for token in found if token is not None and token < self.vocabulary)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, without reading them all."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in sorted({tensor.file for tensor in self.tensors.values()}):
            size = path.stat().st_size
            with path.open("rb") as file:
                for part in range(64):
                    file.seek(size * part // 64)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]

    def _list_tensors(self) -> dict[str, Tensor]:
        from safetensors import safe_open

        index = self.folder / "model.safetensors.index.json"
        if index.is_file():
            names = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
        elif (self.folder / "model.safetensors").is_file():
            names = {"model.safetensors"}
        else:
            raise SetupError(f"{self.source} has no model.safetensors; convert it to safetensors")
        tensors = {}
        for path in (self.folder / name for name in names):
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    part = file.get_slice(name)
                    tensors[name] = Tensor(path, part.get_dtype(), part.get_shape())
        return tensors


def _fetch(source: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {source}; give a model's folder or a hub id")
    repository, _, revision = source.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=_FILES))
    except GatedRepoError as error:
        raise SetupError(f"{source} is gated; accept its licence and set HF_TOKEN") from error
    except Exception as error:
        raise SetupError(
            f"{source} is not a folder and could not be downloaded; check the name and the "
            f"network ({first_line(error)})"
        ) from error

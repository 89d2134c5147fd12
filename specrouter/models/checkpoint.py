"""A model's files: fetched from the hub or found in a folder, and described before loading."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError, first_line

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_SAMPLE_BYTES = 4096
_STORED = {"F32": "float32", "F16": "float16"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str  # As safetensors spells it: BF16, F16, F32, ...
    shape: list[int]


class Checkpoint:
    def __init__(self, source: str) -> None:
        from huggingface_hub.utils.tqdm import disable_progress_bars

        self.source = source
        with disable_progress_bars():  # A model may be refused before its weights are fetched.
            self.folder = _fetch(source)
        if not (self.folder / "config.json").is_file():
            raise SetupError(f"{source} has no config.json; name a Hugging Face model's folder")
        try:
            whole = self._read_config()
            self.architecture: str = whole.model_type
            self.quantised = bool(getattr(whole, "quantization_config", None))
            self.config: Any = whole.get_text_config()
            self.vocabulary: int = self.config.vocab_size
            self.layers: int = self.config.num_hidden_layers
            self.heads: int = self.config.num_attention_heads
            self.kv_heads: int = getattr(self.config, "num_key_value_heads", None) or self.heads
            self.head_dim: int = (
                getattr(self.config, "head_dim", None) or self.config.hidden_size // self.heads
            )
            self.context, self.context_cause = self._context()
            for path in sorted(self._weight_files()):
                if not path.is_file():
                    _fetch_file(source, path, self.folder)
            self.tensors = self._list_tensors()
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"cannot read {source} as a model: {first_line(error)}") from error

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @cached_property
    def expert_parameters(self) -> int:
        return sum(math.prod(t.shape) for name, t in self.tensors.items() if ".experts." in name)

    @property
    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in {t.file for t in self.tensors.values()})

    @property
    def dtype(self) -> str:
        """That of its floating-point weights."""
        floats = [t for t in self.tensors.values() if t.dtype in (*_STORED, "BF16")]
        largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
        return _STORED.get(largest.dtype if largest else "", "bfloat16")

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding."""
        stored = any(name.endswith("lm_head.weight") for name in self.tensors)
        return bool(getattr(self.config, "tie_word_embeddings", False)) and not stored

    @cached_property
    def windows(self) -> list[int]:
        """For each layer, the positions that a row attends to, or 0 for all."""
        window = getattr(self.config, "sliding_window", None) or 0
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"] * self.layers
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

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

    def _read_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        written = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        if "auto_map" in written and written.get("model_type") not in CONFIG_MAPPING:
            raise SetupError(
                f"{self.source} needs its own Python code, which is never run; upgrade "
                "transformers, or choose a model that it supports"
            )
        config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        text = config.get_text_config()
        kinds = set(getattr(text, "layer_types", None) or ())
        if kinds - _ATTENTION_LAYERS or not getattr(text, "num_attention_heads", None):
            raise SetupError(
                f"{self.source} is a {config.model_type} model, whose recurrent state cannot be "
                "rolled back; choose one with attention in every layer"
            )
        return config

    def _context(self) -> tuple[int, str]:
        """The longest sequence in which each position is computed one way, and why if it is less
        than the model claims."""
        config = self.config
        limits = [(getattr(config, "max_position_embeddings", None) or 2048, "")]
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            cause = " (beyond that, its LongRoPE would depend on the batch)"
            limits.append((rope["original_max_position_embeddings"], cause))
        if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
            limits.append((config.attention_chunk_size, " (one chunk of its attention)"))
        return min(limits)

    def _weight_files(self) -> set[Path]:
        index = self.folder / "model.safetensors.index.json"
        if not index.is_file():
            return {self.folder / "model.safetensors"}
        names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
        return {self.folder / name for name in names}

    def _list_tensors(self) -> dict[str, Tensor]:
        from safetensors import safe_open

        tensors = {}
        for path in self._weight_files():
            if not path.is_file():
                raise SetupError(
                    f"{self.source} has no {path.name}, and pickled weights are never loaded; "
                    "use a checkpoint in safetensors"
                )
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    part = file.get_slice(name)
                    tensors[name] = Tensor(path, part.get_dtype(), part.get_shape())
        return tensors


def _fetch(source: str) -> Path:
    """The model's folder, with all but the weights in it."""
    from huggingface_hub import snapshot_download

    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {source}; give a model's folder or a hub id")
    repository, _, revision = source.partition("@")
    with _explained(source):
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=_SMALL_FILES)
        )


def _fetch_file(source: str, path: Path, snapshot: Path) -> None:
    """On this thread, so that Ctrl-C need not wait for gigabytes. The file may not exist."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if not Path(source).expanduser().is_dir():
        with _explained(source), suppress(RemoteEntryNotFoundError):
            name = path.relative_to(snapshot).as_posix()
            hf_hub_download(source.partition("@")[0], name, revision=snapshot.name)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise SetupError(f"{source} is gated; accept its licence and set HF_TOKEN") from error
    except Exception as error:
        raise SetupError(
            f"{source} is not a folder and could not be downloaded; check the name and the "
            f"network ({first_line(error)})"
        ) from error

"""What can be said of a model without loading it."""

import hashlib
import json
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from specrouter.errors import SetupError, first_line
from specrouter.memo import Memo, stamps
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.safetensors import weight_files


class Facts(NamedTuple):
    format: str
    family: str
    precision: str
    parameters: int
    context: int
    width: int
    template: str
    obstacle: str  # Why it cannot generate text, if that is plain to see.
    size: int  # Of its weights' files, in bytes.
    modified: float
    digest: str  # Of the files' names, sizes and times, not of their bytes.


def facts_of(path: Path, memo: Memo) -> Facts:
    """`path` is a model's folder, or the first of its GGUF files."""
    try:
        in_folder = path.is_dir()
        files = sorted(weight_files(path)) if in_folder else locating.fetch(str(path))
        key = stamps(files)
        if in_folder:
            read = _of_folder(path, files)
        else:  # A large vocabulary takes a second to read past.
            read = memo.recall("facts", key, lambda: _of_gguf(files))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read {path} as a model: {first_line(error)}") from error
    return Facts(
        **read,
        size=sum(size for _, size, _ in key),
        modified=max(time for *_, time in key) / 1e9,
        digest=hashlib.sha256(ascii(key).encode()).hexdigest(),
    )


def _of_gguf(files: list[Path]) -> dict[str, Any]:
    from gguf import LlamaFileType

    from specrouter.models.sources.gguf.header import read_header

    metadata, tensors = read_header(files)
    family = metadata["general.architecture"]
    sizes = _sizes([(tensor.dtype, tensor.shape) for tensor in tensors.values()])
    with suppress(KeyError, ValueError):
        sizes["precision"] = LlamaFileType(metadata["general.file_type"]).name.partition("_")[2]
    return sizes | {
        "format": "gguf",
        "obstacle": _obstacle(metadata, tensors),
        "family": family,
        "context": int(metadata.get(f"{family}.context_length", 0)),
        "width": int(metadata.get(f"{family}.embedding_length", 0)),
        "template": str(metadata.get("tokenizer.chat_template", "")),
    }


def _obstacle(metadata: dict[str, Any], tensors: dict[str, Any]) -> str:
    from specrouter.models.sources.gguf.families import FAMILIES
    from specrouter.models.sources.gguf.mends import FAMILY_NAMES
    from specrouter.models.sources.gguf.source import is_a_head

    family = metadata["general.architecture"]
    if is_a_head(metadata, tensors) or metadata.get("general.type") == "adapter":
        return "it is a draft head or an adapter, and not a whole model"
    if metadata.get(f"{family}.pooling_type") or "bert" in family:
        return "embedders and rerankers do not run from GGUF; give its hub id or its folder"
    if FAMILY_NAMES.get(family, family) not in FAMILIES:
        return f"its architecture, {family!r:.40}, does not run from GGUF"
    return ""


def _of_folder(folder: Path, files: list[Path]) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    tensors = []
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                parts = map(file.get_slice, file.keys())
                tensors += [(part.get_dtype(), part.get_shape()) for part in parts]
        except SafetensorError as error:
            raise ValueError(f"{path.name}: {error}") from error
    config, jinja = read("config.json"), folder / "chat_template.jinja"
    classes = str(config.get("architectures") or "CausalLM")
    generates = any(word in classes for word in ("CausalLM", "LMHead", "ConditionalGeneration"))
    config |= config.get("text_config") or {}
    words = read("chat_template.json") | read("tokenizer_config.json")
    context = config.get("max_position_embeddings") or config.get("n_positions") or 0
    return _sizes(tensors) | {
        "format": "safetensors",
        "obstacle": "" if generates else "it neither generates text nor has a modules.json",
        "family": str(config.get("model_type", "")),
        "context": int(read("sentence_bert_config.json").get("max_seq_length") or context),
        "width": int(config.get("hidden_size") or config.get("n_embd") or 0),
        "template": jinja.read_text(encoding="utf-8")
        if jinja.is_file()
        else str(words.get("chat_template") or ""),
    }


def _sizes(tensors: list[tuple[str, list[int]]]) -> dict[str, Any]:
    counts = Counter[str]()
    for dtype, shape in tensors:
        counts[dtype] += math.prod(shape)
    return {"parameters": counts.total(), "precision": max(counts, key=counts.__getitem__)}

"""Tells an embedder or a reranker from a model that generates, by the files in its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

Task = Literal["generate", "embed", "rerank"]


def task_of(folder: Path) -> Task:
    classes = _read(folder / "config.json").get("architectures") or ()
    saved_as = _read(folder / "config_sentence_transformers.json").get("model_type")
    if saved_as == "CrossEncoder" or "ForSequenceClassification" in str(classes):
        return "rerank"
    return "embed" if (folder / "modules.json").is_file() else "generate"


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):  # Loading the model will say what is wrong.
        return dict(json.loads(path.read_bytes()))
    return {}

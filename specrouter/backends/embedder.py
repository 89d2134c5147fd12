"""An embedder or a reranker, run by sentence-transformers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.backends.loader import quiet
from specrouter.backends.sharing import MakeRoom, Shared
from specrouter.errors import EngineError, SetupError, first_line
from specrouter.models import machine
from specrouter.models.markers import whole_characters
from specrouter.models.sources.embedders import Task

Input = str | tuple[str, str]  # A text to embed, or a query with a document.

_BATCH_TOKENS = 2048  # With padding. A longer text is a batch by itself.
_WORKING_BYTES = 512 << 20
_MOST_LETTERS = 64  # For each token of the context. Far more than any text has.


def check_installed(name: str) -> None:
    if not find_spec("sentence_transformers"):
        raise SetupError(
            f"{name} needs sentence-transformers; install SpecRouter with its `embeddings` extra, "
            "or pip install sentence-transformers"
        )


class Embedder:
    """Its methods are for `worker`, so that requests take turns batch by batch. It does not wait
    for the pools' turn: one long text would stall their streams."""

    can_serve, gpu_bytes = True, 0

    def __init__(
        self, folder: Path, task: Task, threads: int | None, shared: Shared, make_room: MakeRoom
    ) -> None:
        import sentence_transformers
        import torch

        if pickled := [path for path in folder.glob("*/*.bin") if _is_needed(path)]:
            raise SetupError(f"{pickled[0]} is pickled, and is never loaded; use safetensors")
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        device = "cpu"  # A pool on a GPU takes nearly all of it for its KV cache.
        shared.clear_space(
            size, size + _WORKING_BYTES, lambda: {device: machine.free_memory()}, make_room
        )
        torch.set_num_threads(threads or machine.cores())
        kind: Any = getattr(
            sentence_transformers, "CrossEncoder" if task == "rerank" else "SentenceTransformer"
        )
        try:
            with quiet():
                self._model = kind(
                    str(folder),
                    device=device,
                    local_files_only=True,
                    trust_remote_code=False,
                    model_kwargs={"use_safetensors": True},
                )
        except Exception as error:
            raise SetupError(f"cannot run {folder}: {first_line(error)}") from error
        if not {"text", "message"} >= set(self._model.modalities):  # It would fetch a URL's image.
            raise SetupError(f"{folder} takes more than text; choose a text model")
        if task == "rerank" and self._model.num_labels != 1:
            raise SetupError(f"{folder} is a classifier, and a reranker gives one score")
        self.tokenizer = self._model.tokenizer
        if not getattr(self.tokenizer, "is_fast", False):
            raise SetupError(f"{folder} is not a transformer with a fast tokenizer; choose another")
        self.context: int = self._model.max_seq_length
        self.worker = ThreadPoolExecutor(1, "specrouter-embedder")
        self.stopped: EngineError | None = None
        shared.reserve(self._model, {device: size})

    def measured(self, inputs: Sequence[Input]) -> tuple[list[Input], list[int]]:
        """The inputs without what lies far past the context, and their tokens. One that is too long
        counts as one more than the context."""
        clip = cache(self._clipped)  # A query comes with each of its documents.
        clipped = [
            clip(each) if isinstance(each, str) else (clip(each[0]), clip(each[1]))
            for each in inputs
        ]
        encoded = self.tokenizer(clipped, truncation=True, max_length=self.context + 1)
        return list(clipped), list(map(len, encoded["input_ids"]))

    def run(self, inputs: Sequence[Input]) -> NDArray[np.float32]:
        """A vector for each text, or a score for each pair."""
        compute = self._model.encode if isinstance(inputs[0], str) else self._model.predict
        results = compute(list(inputs), batch_size=len(inputs), show_progress_bar=False)
        return np.asarray(results, np.float32)

    def stop(self, reason: EngineError) -> None:
        self.stopped = reason

    def close(self) -> Sequence[object]:
        self.worker.shutdown(cancel_futures=True)
        model, self._model = self._model, None
        return list(model.modules())

    def _clipped(self, text: str) -> str:
        """A tokenizer that cuts a long pair takes time and memory by the square of its length."""
        text, most = whole_characters(text[: _MOST_LETTERS * self.context]), 2 * self.context
        if len(text) <= most:
            return text
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = encoded["offset_mapping"]
        return text[: offsets[most][0]] if len(offsets) > most else text


def batches_of(lengths: Sequence[int]) -> list[list[int]]:
    """The indices of inputs, with those of like length together."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(index)
    return batches


def _is_needed(weights: Path) -> bool:
    return weights.stem == "pytorch_model" and not weights.with_name("model.safetensors").exists()

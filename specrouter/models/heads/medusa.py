"""Medusa: a small network for each of the next few tokens, all on the same state."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.arrays import namespace
from specrouter.models.executor import Array
from specrouter.models.heads.head import OUTPUT, Head, Pieces, Rows
from specrouter.models.sources import hub
from specrouter.models.sources.safetensors import weight_files
from specrouter.models.sources.source import Source

_FILE = "medusa_lm_head.safetensors"
_NAMES = {  # Its authors', and then vLLM's.
    r"(\d+)\.(\d+)\.linear\.(\w+)": r"blocks.\1.\2.\3",
    r"(\d+)\.\d+\.weight": r"lm_head.\1.weight",
    r"blocks\.(\d+)\.layers\.(\d+)\.(\w+)": r"blocks.\1.\2.\3",
    r"lm_heads\.(\d+)\.weight": r"lm_head.\1.weight",
    r"(lm_head\.weight|token_map)": r"\1",
}


class Medusa(Head):
    def __init__(self, name: str, folder: Path, target: Source, config: dict[str, Any]) -> None:
        super().__init__(name, folder, target)
        shape, authors_file = target.architecture, folder / _FILE
        self.architecture = replace(shape, layers=())
        if not any(path.is_file() for path in (authors_file, *weight_files(folder))):
            hub.fetch_file(name, authors_file, folder)
        self._open(_renamed, [authors_file] if authors_file.is_file() else ())
        self.depth = len(self._numbered("blocks.{}.0"))
        if not self.depth:
            raise SetupError(f"{name} has none of Medusa's tensors; download it again")
        self._blocks = [self._numbered(f"blocks.{head}.{{}}") for head in range(self.depth)]
        self._require("width", self.tensor("blocks.0.0.weight").shape[1], shape.width)
        # Heads may share an output matrix: the first one's, or the target's.
        outputs = self._numbered("lm_head.{}") or [OUTPUT]
        self._outputs = outputs + outputs[:1] * (self.depth - len(outputs))
        size = self.tensor(f"{outputs[0]}.weight").shape[0] if self.has(outputs[0]) else 0
        if "token_map" in self.tensors and self.tensor("token_map").shape == [size]:
            self._tokens = self.floats("token_map").astype(np.int64)
            size = config.get("vocab_size", 0)
        self._require("vocabulary", size or shape.vocabulary, shape.vocabulary)

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        """A whole model that was trained together with its heads is not one."""
        return bool(config.get("model_type", "medusa" * ("medusa_num_heads" in config)) == "medusa")

    @property
    def multiplied(self) -> int:
        return self.parameters if self.has(self._outputs[0]) else super().multiplied

    @property
    def share_read(self) -> float:
        return 1 / len(set(self._outputs))

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        return states, states

    def score(
        self, pieces: Pieces, hidden: Array, depths: list[int], texts: Sequence[Sequence[int]]
    ) -> Array:
        xp, heads = namespace(hidden), [min(depth, self.depth - 1) for depth in depths]
        found: dict[int, Array] = {}
        for head in set(heads):
            served = [row for row, each in enumerate(heads) if each == head]
            stream = hidden[served]
            for module in self._blocks[head]:
                half = pieces.multiply(module, stream) / 2
                stream = stream + half * (1 + xp.tanh(half))  # SiLU, which cannot overflow.
            if self._tokens is None:
                logits = pieces.score(self._outputs[head], stream, [texts[row] for row in served])
            else:
                logits = self._widened(pieces.multiply(self._outputs[head], stream), self._tokens)
            found |= dict(zip(served, logits, strict=True))
        return xp.stack([found[row] for row in range(len(heads))])

    def _numbered(self, pattern: str) -> list[str]:
        return list(takewhile(self.has, map(pattern.format, count())))


def _renamed(stored: str) -> str:
    bare = re.sub(r"^medusa_heads?\.", "", stored)
    found = ((re.fullmatch(pattern, bare), name) for pattern, name in _NAMES.items())
    return next((match.expand(name) for match, name in found if match), "")

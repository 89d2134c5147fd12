"""The layer for multi-token prediction inside a Qwen 3.5 checkpoint."""

from collections.abc import Container

import numpy as np
from numpy.typing import NDArray

from specrouter.models.executor import Array
from specrouter.models.heads.head import Head, Pieces, Rows, side_by_side
from specrouter.models.sources.source import Source


class Mtp(Head):
    earliest = 1  # No state comes before the first token.

    def __init__(self, name: str, target: Source, layer: Source) -> None:
        """`layer` is the target's `prediction_layer`."""
        super().__init__(name, min(target.files).parent, target)
        self.architecture, self.tensors = layer.architecture, layer.tensors
        self.in_blocks, self.fingerprint = layer.in_blocks, target.fingerprint
        self._stored = layer
        self._refuse_quantised()

    def rows(self, name: str, types: Container[str]) -> NDArray[np.uint8]:
        return self._stored.rows(name, types)

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return self._stored.floats(name, rows)

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        both = side_by_side(
            self._norm(pieces, "model.pre_fc_norm_embedding", pieces.embed(rows.tokens)),
            self._norm(pieces, "model.pre_fc_norm_hidden", states),
        )
        stream = self._layer(pieces, 0, rows, pieces.multiply("model.fc", both))
        hidden = self._norm(pieces, "model.norm", stream)
        return hidden, hidden

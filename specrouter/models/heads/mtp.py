"""The layer for multi-token prediction inside a Qwen 3.5 checkpoint."""

import re
from dataclasses import replace

from specrouter.models.architecture import Attention
from specrouter.models.executor import Array
from specrouter.models.heads.head import Head, Pieces, Rows, side_by_side
from specrouter.models.sources.safetensors import Safetensors

_OWN = re.compile(r"(?:model\.)?mtp\.(?!layers\.[1-9])(.+)")  # Of several layers, the first.


class Mtp(Head):
    earliest = 1  # No state comes before the first token.

    def __init__(self, name: str, target: Safetensors) -> None:
        super().__init__(name, target.folder, target)
        shape = target.architecture
        layer = next(each for each in shape.layers if isinstance(each.mixer, Attention))
        self.architecture = replace(shape, layers=(layer,))
        self._open(lambda stored: f"model.{own[1]}" if (own := _OWN.fullmatch(stored)) else "")

    @staticmethod
    def is_in(target: Safetensors) -> bool:
        return "qwen3_5" in target.architecture.family and any(map(_OWN.fullmatch, target.stored))

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        both = side_by_side(
            self._norm(pieces, "model.pre_fc_norm_embedding", pieces.embed(rows.tokens)),
            self._norm(pieces, "model.pre_fc_norm_hidden", states),
        )
        stream = self._layer(pieces, 0, rows, pieces.multiply("model.fc", both))
        hidden = self._norm(pieces, "model.norm", stream)
        return hidden, hidden

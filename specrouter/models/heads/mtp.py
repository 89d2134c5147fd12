"""The layer for multi-token prediction of Qwen3-Next and Qwen 3.5."""

from specrouter.models.executor import Array
from specrouter.models.heads.head import Head, Pieces, Rows, side_by_side
from specrouter.models.sources.source import Source


class Mtp(Head):
    earliest = 1  # No state comes before the first token.

    def __init__(self, name: str, target: Source, layer: Source) -> None:
        """`layer` is the target's `prediction_layer`, or one from a file of its own."""
        super().__init__(name, min(layer.files).parent, target)
        self.architecture = layer.architecture
        self._read_from(layer)
        self._require("width", layer.tensor("model.fc.weight").shape[0], target.architecture.width)

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        both = side_by_side(
            self._norm(pieces, "model.pre_fc_norm_embedding", pieces.embed(rows.tokens)),
            self._norm(pieces, "model.pre_fc_norm_hidden", states),
        )
        stream = self._layer(pieces, 0, rows, pieces.multiply("model.fc", both))
        hidden = self._norm(pieces, "model.norm", stream)
        return hidden, hidden

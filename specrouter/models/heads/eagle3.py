"""EAGLE-3: one layer on states from three depths of the target, often with a small vocabulary."""

from dataclasses import replace
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.executor import Array
from specrouter.models.heads.head import (
    EMBEDDING,
    Head,
    Origin,
    Pieces,
    Rows,
    plain_layers,
    plain_name,
    side_by_side,
)
from specrouter.models.parts.attention import Attention
from specrouter.models.sources.source import Source

_TAPS = "eagle_aux_hidden_state_layer_ids"
_SAMPLE = slice(192, 256)  # Rows of an embedding. Training would have changed some of them.


class Eagle3(Head):
    """From its authors' checkpoints, SpecForge's or those of `speculators`."""

    earliest = 1  # No state comes before the first token.

    def __init__(self, name: str, origin: Origin, target: Source, config: dict[str, Any]) -> None:
        super().__init__(name, origin, target)
        shape, settings = target.architecture, config.get("transformer_layer_config", config)
        described = plain_layers(name, settings)
        if len(described.layers) != 1:
            raise SetupError(f"{name} must have one layer, like Llama's; choose another head")
        self._require("width", config.get("target_hidden_size") or described.width, shape.width)
        self._require("vocabulary", described.vocabulary, shape.vocabulary)
        [layer] = described.layers
        assert isinstance(layer.mixer, Attention)
        # It attends to a token's embedding and a state, side by side.
        self._attention = replace(layer.mixer, input_width=2 * described.width)
        layers = (layer.with_mixer(self._attention),)
        self.architecture = replace(described, layers=layers, context=shape.context)
        self.guess_width = described.width
        self.taps = _taps(config, len(shape.layers))
        if not all(0 <= tap < len(shape.layers) for tap in self.taps):
            self._require("number of layers", f"over {max(map(abs, self.taps))}", len(shape.layers))
        self._normed_residual = bool(config.get("norm_before_residual"))
        self._normed_guess = bool(config.get("norm_output"))

        self._open(lambda stored: plain_name(stored.replace("midlayer.", "layers.0.")))
        table = f"{EMBEDDING}.weight"
        if all(table in each.tensors for each in (self, target)) and np.array_equal(
            self.floats(table, _SAMPLE), target.floats(table, _SAMPLE)
        ):
            del self.tensors[table]
        self._read_vocabulary()

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        if kind := config.get("speculators_model_type"):
            return bool(kind == "eagle3")
        return "draft_vocab_size" in config or "Eagle3" in str(config.get("architectures"))

    def enter(self, pieces: Pieces, states: Array) -> Array:
        if self.has("input_norm"):
            states = self._norm(pieces, "input_norm", states)
        if self.has("fc_norm.0"):
            each = states.reshape(len(states), len(self.taps), -1)
            taps = range(len(self.taps))
            states = side_by_side(*(self._norm(pieces, f"fc_norm.{i}", each[:, i]) for i in taps))
        return pieces.multiply("fc", states)

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        [layer] = self.architecture.layers
        tokens = self._norm(pieces, "model.layers.0.input_layernorm", pieces.embed(rows.tokens))
        normed = self._norm(pieces, "model.layers.0.hidden_norm", states)
        stream = (normed if self._normed_residual else states)[rows.wanted]
        stream = stream + pieces.part(0, self._attention, side_by_side(tokens, normed), rows.spans)
        stream = stream + self._block(pieces, 0, layer.blocks[1], rows, stream)
        hidden = self._norm(pieces, "norm", stream)
        return hidden, hidden if self._normed_guess else stream


def _taps(config: dict[str, Any], layers: int) -> tuple[int, ...]:
    # Within `eagle_config`, a number names the layer that a state leaves.
    left = (config.get("eagle_config") or {}).get(_TAPS) or ()
    return tuple(config.get(_TAPS) or [each + 1 for each in left] or (2, layers // 2, layers - 3))

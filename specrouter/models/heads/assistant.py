"""Gemma 4's assistant: a few narrow layers that attend to the target's own keys and values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.architecture import Layer
from specrouter.models.arrays import beside, namespace
from specrouter.models.executor import Array
from specrouter.models.families import gemma4, generic
from specrouter.models.heads.head import EMBEDDING, OUTPUT, Head, Origin, Pieces, Rows, side_by_side
from specrouter.models.parts.attention import Attention
from specrouter.models.sources.source import Source

_CLUSTERS = "masked_embedding.centroids"


class Assistant(Head):
    """All the rows of a draft lie where the first does, and see only what the target computed."""

    lead = 1  # A row is given the last position that it sees, and lies just after it.

    def __init__(self, name: str, origin: Origin, target: Source, config: dict[str, Any]) -> None:
        from transformers import AutoConfig

        super().__init__(name, origin, target)
        whole, shape = AutoConfig.for_model(**config), target.architecture
        self._require("family", "gemma4", shape.family.partition("_")[0])
        self._require("width", whole.backbone_hidden_size, shape.width)
        text = whole.get_text_config()
        self._require("vocabulary", text.vocab_size, shape.vocabulary)
        text.num_kv_shared_layers = 0  # They are the target's, as `_reading` says.
        described = gemma4.complete(generic.outline(name, text), text)
        layers = tuple(map(self._reading, described.layers))
        self.architecture = replace(described, layers=layers, context=shape.context)
        # Its table serves only as its output matrix.
        table = f"{OUTPUT}.weight" * whole.tie_word_embeddings
        self._open(lambda stored: table if stored == f"{EMBEDDING}.weight" else stored)
        self._clusters, self._chosen = None, whole.centroid_intermediate_top_k
        if whole.use_ordered_embeddings:
            order = self.floats("masked_embedding.token_ordering").astype(np.int64)
            self._clusters = order.reshape(whole.num_centroids, -1)

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        depths = iter(rows.depths)
        spans = []
        for span in rows.spans:
            places = zip(span.positions, islice(depths, len(span.tokens)), strict=True)
            spans.append(span._replace(positions=[max(0, p - depth - 1) for p, depth in places]))
        stream = pieces.multiply("pre_projection", side_by_side(pieces.embed(rows.tokens), states))
        for index in range(len(self.architecture.layers)):
            stream = self._layer(pieces, index, rows._replace(spans=spans), stream)
        hidden = self._norm(pieces, "model.norm", stream)
        return hidden, pieces.multiply("post_projection", hidden)

    def score(
        self, pieces: Pieces, hidden: Array, depths: list[int], texts: Sequence[Sequence[int]]
    ) -> Array:
        """With clusters, it proposes only the tokens of the likeliest few."""
        logits = pieces.score(OUTPUT, hidden, texts)
        if self._clusters is None:
            return logits
        scores = beside(pieces.multiply(_CLUSTERS, hidden), self._clusters)
        best = np.argpartition(-scores, self._chosen - 1)[:, : self._chosen]
        tokens = beside(self._clusters[best].reshape(len(hidden), -1), logits)
        kept = [row[allowed] for row, allowed in zip(logits, tokens, strict=True)]
        return self._widened(namespace(logits).stack(kept), tokens)

    def _reading(self, layer: Layer) -> Layer:
        """The layer, on the KV of the target's last one of its kind."""
        attention, mixers = layer.mixer, self.target.architecture.mixers
        assert isinstance(attention, Attention)
        alike = {i: m for i, m in mixers.items() if m.kept and m.is_local == attention.is_local}
        if not alike:
            raise SetupError(
                f"{self.name} does not fit {self.target.name}, which lacks a kind of layer"
            )
        theirs = alike[max(alike)]
        assert isinstance(theirs, Attention)
        self._require("size of key", attention.head_dim, theirs.head_dim)
        # The target's window holds the row's own position too.
        window = max(1, theirs.window - 1) * theirs.is_local
        mixer = replace(attention, kv_heads=theirs.kv_heads, window=window, reads=max(alike))
        return layer.with_mixer(mixer)

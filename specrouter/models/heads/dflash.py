"""DFlash: a few layers that fill in a whole block of masked tokens in one pass.

The block attends to itself, and to keys and values that are made from the target's states. Those of
position p − 1 lie in row p, so the block lies one position further on too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from specrouter.errors import SetupError
from specrouter.models.arrays import namespace
from specrouter.models.executor import PAGE_SIZE, Array, Span
from specrouter.models.heads.head import (
    EMBEDDING,
    OUTPUT,
    Head,
    Origin,
    Pieces,
    Rows,
    plain_layers,
    plain_name,
)
from specrouter.models.sources.source import Source

_KEPT_BLOCKS = 64  # Drafts that can be under way. A guess names its block by a number below this.
_LONGEST_BLOCK = 64
_USED = re.compile(
    rf"(fc|hidden_norm|norm|{EMBEDDING}|{OUTPUT}|model\.layers\.\d+\.(self_attn\.(\w_proj|\w_norm)"
    r"|mlp\.\w+_proj|input_layernorm|post_attention_layernorm))\.(weight|bias)|d2t"
)


class DFlash(Head):
    """From its authors' checkpoints, transformers' or those of `speculators`. Each token of a draft
    is scored only once the planner asks for it, since the output matrix is the dearest of all."""

    earliest = 1  # No state comes before the first token.

    def __init__(self, name: str, origin: Origin, target: Source, config: dict[str, Any]) -> None:
        super().__init__(name, origin, target)
        shape, self._unscaling = target.architecture, 1.0
        if "speculators_model_type" in config:
            config = _in_authors_form(config, len(shape.layers))
            self._unscaling = 1 / shape.embedding_scale  # It is trained on the table as stored.
        own = config | config.get("dflash_config", {})
        described = plain_layers(name, {"vocab_size": shape.vocabulary} | config)
        self._require("width", described.width, shape.width)
        self._require("vocabulary", described.vocabulary, shape.vocabulary)
        # Its files keep their rows in the order that Qwen's do.
        self.architecture = replace(described, family="qwen3", context=shape.context)
        self.taps = tuple(left + 1 for left in own["target_layer_ids"])
        if not all(0 <= tap <= len(shape.layers) for tap in self.taps):
            self._require("number of layers", f"at least {max(self.taps)}", len(shape.layers))
        # The block's first row has the last known token, and some heads draft from that row too.
        self._first = int(not own.get("sample_from_anchor"))
        self._size, self._mask = own.get("block_size", 16), own["mask_token_id"]
        self.depth = self._size - self._first
        if not (0 < self.depth < _LONGEST_BLOCK and 0 <= self._mask < shape.vocabulary):
            raise ValueError("its block_size or its mask_token_id is impossible")
        self._causal = [_is_causal(own, mixer.window) for mixer in described.mixers.values()]
        self.sees_ahead = not all(self._causal)
        self.scratch_pages = self.depth // PAGE_SIZE + 2
        self._blocks: dict[int, Array] = {}
        self._numbers = count()
        self._open(_renamed)
        for unknown in (tensor for tensor in self.tensors if not _USED.fullmatch(tensor)):
            raise SetupError(f"{name} is a variant of DFlash with {unknown!r:.60}; choose another")
        self._read_vocabulary()

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        if kind := config.get("speculators_model_type"):
            return bool(kind == "dflash")
        return "dflash_config" in config or {"target_layer_ids", "mask_token_id"} <= config.keys()

    def enter(self, pieces: Pieces, states: Array) -> Array:
        return self._norm(pieces, "hidden_norm", pieces.multiply("fc", states))

    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        owners = [span for span in rows.spans for _ in span.tokens]
        if true := [row for row, depth in enumerate(rows.depths) if not depth]:
            spans = {id(owners[row]): owners[row]._replace(wanted=0) for row in true}
            for index, mixer in self.architecture.mixers.items():
                pieces.part(index, mixer, states[true], [*spans.values()])
        positions = [position for span in rows.spans for position in span.positions]
        hidden, guesses = [], namespace(states).zeros_like(states[rows.wanted])
        for place, row in enumerate(rows.wanted):
            if (given := owners[row].hidden) and positions[row] < given.known:
                hidden.append(states[row])  # It is only catching up, and begins no draft.
                continue
            if depth := rows.depths[row]:
                number = int(states[row, 0])
            else:
                number = next(self._numbers) % _KEPT_BLOCKS
                span = self._block_span(pieces, owners[row].pages, positions[row], rows.tokens[row])
                self._blocks[number] = self._fill(pieces, span)
            hidden.append(self._blocks[number][min(self._first + depth, self._size - 1)])
            guesses[place, 0] = number
        return namespace(states).stack(hidden), guesses

    def _block_span(self, pieces: Pieces, pages: Sequence[int], last: int, token: int) -> Span:
        """The block's keys and values go to scratch pages, after a copy of the row's own page."""
        index, positions = last // PAGE_SIZE, list(range(last + 1, last + 1 + self._size))
        copies = (last + 1) % PAGE_SIZE > 0
        table = [*pages[: index + 1 - copies], *pieces.scratch_pages]
        slots = [table[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
        tokens = [token, *[self._mask] * (self._size - 1)]
        return Span(tokens, positions, slots, table, len(tokens), pages[index] if copies else -1)

    def _fill(self, pieces: Pieces, span: Span) -> Array:
        stream = pieces.embed(span.tokens) * self._unscaling
        for index, causal in enumerate(self._causal):
            spans = _row_by_row(span) if causal and self.sees_ahead else [span]
            rows = Rows(spans, span.tokens, [], list(range(span.wanted)))
            stream = self._layer(pieces, index, rows, stream)
        return self._norm(pieces, "norm", stream)


def _in_authors_form(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """From the form of `speculators`, where a number names the layer that a state enters."""
    for key in ("aux_hidden_state_layer_ids", "mask_token_id"):
        if config.get(key) is None:
            raise KeyError(key)
    if layers in (taps := config["aux_hidden_state_layer_ids"]):
        raise ValueError("it reads the target's last state before its norm, which is not supported")
    own = {
        "target_layer_ids": [entered - 1 for entered in taps],
        "mask_token_id": config["mask_token_id"],
        "block_size": config["block_size"],
        "sample_from_anchor": config.get("sample_from_anchor"),
        "causal": False if config.get("sliding_window_non_causal", True) else None,
    }
    return dict(config["transformer_layer_config"], dflash_config=own)


def _is_causal(own: dict[str, Any], window: int) -> bool:
    """Whether a layer hides the block's later rows. Unless told, its authors' do so only with a
    window, and transformers' never."""
    told = (own[key] for key in ("is_causal", "causal") if own.get(key) is not None)
    return bool(next(told, window and "dflash_config" in own))


def _row_by_row(span: Span) -> list[Span]:
    """No row sees beyond its own span."""
    return [
        Span([token], [span.positions[i]], [span.slots[i]], span.pages, 1, -1 if i else span.fork)
        for i, token in enumerate(span.tokens)
    ]


def _renamed(stored: str) -> str:
    return plain_name(stored.replace("encoder.", "").replace("output_norm_enc", "hidden_norm"))

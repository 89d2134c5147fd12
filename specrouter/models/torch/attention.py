"""An attention function for transformers that reads and writes our KV pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from specrouter.models.executor import PAGE_SIZE, Span

NAME = "specrouter_paged"


class KvStore:
    """Keys and values as [slot][head][dim], made when a layer first shows their shape."""

    def __init__(self, pages: int) -> None:
        self._slots = pages * PAGE_SIZE
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def write(
        self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores [row][head][dim], and returns the whole layer."""
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty((self._slots, *keys.shape[1:])),
                values.new_empty((self._slots, *values.shape[1:])),
            )
        self._layers[layer][0][slots] = keys
        self._layers[layer][1][slots] = values
        return self._layers[layer]


@dataclass
class _Sequence:
    rows: slice
    context: torch.Tensor  # The slot of each position that a row can see.
    age: torch.Tensor  # [row][position]: how far the position lies behind the row.


class Batch:
    """The spans of one pass, laid end to end as a single row of tokens."""

    def __init__(self, spans: Sequence[Span], store: KvStore, device: torch.device) -> None:
        def tensor(values: list[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        self.store = store
        self.tokens = tensor([token for span in spans for token in span.tokens])
        self.positions = tensor([position for span in spans for position in span.positions])
        self.slots = tensor([slot for span in spans for slot in span.slots])
        self.sequences = []
        wanted, copied, copies = list[int](), list[int](), list[int]()
        end = 0
        for span in spans:
            rows = slice(end, end + len(span.tokens))
            end = rows.stop
            seen = torch.arange(max(span.positions) + 1, device=device)
            context = tensor(span.pages)[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            if span.fork >= 0:
                page, offset = divmod(span.slots[0], PAGE_SIZE)
                copied += range(span.fork * PAGE_SIZE, span.fork * PAGE_SIZE + offset)
                copies += range(page * PAGE_SIZE, page * PAGE_SIZE + offset)
            self.sequences.append(_Sequence(rows, context, self.positions[rows, None] - seen))
            wanted += range(end - span.wanted, end)
        self.wanted = tensor(wanted)
        self.forks = (tensor(copied), tensor(copies)) if copied else None  # Slots: from, to.


def paged_attention(
    module: Any,
    query: torch.Tensor,  # [1][head][row][dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    paged_batch: Batch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """transformers passes a custom function no mask, so this applies causality and windows."""
    if softcap is not None or s_aux is not None:
        raise NotImplementedError("its attention has a soft cap or sinks")
    keys, values = paged_batch.store.write(
        module.layer_idx, paged_batch.slots, key[0].transpose(0, 1), value[0].transpose(0, 1)
    )
    if paged_batch.forks:
        copied, copies = paged_batch.forks
        keys[copies], values[copies] = keys[copied], values[copied]
    mixed = []
    for sequence in paged_batch.sequences:
        visible = sequence.age >= 0
        if sliding_window:
            visible &= sequence.age < sliding_window
        mixed.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[:, :, sequence.rows],
                keys[sequence.context].transpose(0, 1)[None],
                values[sequence.context].transpose(0, 1)[None],
                attn_mask=visible,
                scale=scaling,
                enable_gqa=True,
            )
        )
    return torch.cat(mixed, dim=2).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, paged_attention)

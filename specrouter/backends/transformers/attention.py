"""An attention function for transformers that reads and writes our KV pages.

transformers hands a custom function no mask, so this applies causality, windows, soft caps and
sinks itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from transformers import AttentionInterface

from specrouter.backends.batch import Batch, Terms
from specrouter.backends.kv_store import KvMemory
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.part import Mixer

NAME = "specrouter_paged"


# Queries [head][row][dim], and a layer of the KV store give [row][head][dim].
Attend = Callable[[torch.Tensor, torch.Tensor, Batch, Terms], torch.Tensor]


class Paging(NamedTuple):
    """What a model's forward pass carries down to `paged_attention`."""

    global_: Batch
    local: Batch
    memory: KvMemory
    mixers: dict[int, Mixer]  # By layer.
    attend: Attend


def paged_attention(
    module: Any,
    query: torch.Tensor,  # [1][head][row][dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    paging: Callable[[], Paging],  # In a function, which accelerate's hooks do not take apart.
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    global_, local, memory, mixers, attend = paging()
    mixer = mixers[module.layer_idx]
    assert isinstance(mixer, Attention)
    batch, store = (local, memory.local) if mixer.is_local else (global_, memory.global_)
    batch = batch.on(query.device)
    if mixer.reads is None:
        stored = store.write(module.layer_idx, batch, key[0], value[0])
    else:
        stored = store.layers[mixer.reads].to(query.device)
    terms = Terms(scaling or query.shape[-1] ** -0.5, mixer.window, softcap or 0.0, s_aux)
    return attend(query[0], stored, batch, terms)[None], None


def attend_in_turn(
    queries: torch.Tensor, stored: torch.Tensor, batch: Batch, terms: Terms
) -> torch.Tensor:
    """Plain torch, a span at a time."""
    if terms.window not in batch.views:
        batch.views[terms.window] = _sights(batch, terms.window)
    mixed = []
    for rows, slots, visible in cast(list[_Sight], batch.views[terms.window]):
        seen = stored[:, slots] if isinstance(slots, slice) else stored.index_select(1, slots)
        keys, values = seen.tensor_split([queries.shape[-1]], dim=-1)
        mixed.append(attend_to(queries[:, rows], keys, values, visible, terms))
    return torch.cat(mixed) if mixed[1:] else mixed[0].contiguous()


class _Sight(NamedTuple):
    rows: slice
    slots: torch.Tensor | slice  # Of the positions that any of the rows sees.
    visible: torch.Tensor | None  # [row][position], unless a single row sees them all.


def _sights(batch: Batch, window: int) -> list[_Sight]:
    sights, end, device = [], 0, batch.slots.device
    for span in batch.spans:
        rows = slice(end, end := end + len(span.tokens))
        length = max(span.positions) + 1
        # A row sees the positions below `opening`, and those less than `latest` behind it.
        latest, opening = window or span.reach or length, 0 if window else PAGE_SIZE
        begin = max(0, min(span.positions) + 1 - latest)
        begin = begin if begin > opening else 0
        pages, seen = span.pages[: -(-length // PAGE_SIZE)], torch.arange(begin, length)
        if gap := begin and opening:
            seen = torch.cat([torch.arange(opening), seen])
        slots: torch.Tensor | slice = slice(
            pages[0] * PAGE_SIZE + begin, pages[0] * PAGE_SIZE + length
        )
        if gap or pages[0] < 0 or pages != list(range(pages[0], pages[0] + len(pages))):
            slots = (torch.tensor(pages)[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE).to(
                device
            )
        age = torch.tensor(span.positions)[:, None] - seen
        visible = ((age >= 0) & ((age < latest) | (seen < opening))) if len(age) > 1 else None
        sights.append(_Sight(rows, slots, visible if visible is None else visible.to(device)))
    return sights


def attend_to(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor | None,
    terms: Terms,
) -> torch.Tensor:
    # The heads that share keys become rows of one head, so that keys are never repeated.
    (heads, rows, dim), group = queries.shape, len(queries) // len(keys)
    queries = queries.reshape(len(keys), group * rows, dim)
    visible = None if visible is None else visible.repeat(group, 1)
    if not terms.cap and terms.sinks is None:
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=terms.scale
        )
    else:
        scores = (queries @ keys.mT).float() * terms.scale
        if terms.cap:
            scores = terms.cap * torch.tanh(scores / terms.cap)
        if visible is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        if terms.sinks is not None:
            sinks = terms.sinks.float().repeat_interleave(rows).view(len(keys), -1, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        mixed = scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype) @ values
    return mixed.reshape(heads, rows, -1).transpose(0, 1)


AttentionInterface.register(NAME, paged_attention)

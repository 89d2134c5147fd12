"""A head's arithmetic in plain torch."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.nn.functional import linear
from transformers.activations import ACT2FN

from specrouter.backends.batch import Terms
from specrouter.backends.heads.states import States
from specrouter.backends.kv_store import KvStore
from specrouter.backends.transformers.attention import attend_to
from specrouter.backends.transformers.executor import TorchExecutor
from specrouter.models.architecture import Attention, Experts, GatedMlp
from specrouter.models.executor import PAGE_SIZE, Array, Capacity, Span
from specrouter.models.heads.head import EMBEDDING, rms_norm
from specrouter.models.placement import HeadPlacement


class TorchPieces:
    def __init__(self, placement: HeadPlacement, capacity: Capacity, target: TorchExecutor) -> None:
        head, device = placement.source, torch.device(placement.device)
        self._head, self._target, self._device = head, target, device
        self._dtype = getattr(torch, placement.spec.dtype)
        self._store = KvStore(capacity.pages)
        self._tensors = {
            name: torch.from_numpy(head.floats(name)).to(
                device, self._dtype if len(tensor.shape) > 1 else torch.float32
            )
            for name, tensor in head.tensors.items()
        }
        self._frequencies = cache(lambda rope: torch.tensor(rope.frequencies, device=device))
        shape = capacity.pages * PAGE_SIZE, head.state_width
        stored = torch.empty(shape, dtype=torch.bfloat16, device=device)
        self.states = States(head.taps, head.has_kv, stored)

    def tensor(self, name: str) -> Array:
        self._head.tensor(name)  # It says what is missing.
        return self._tensors[name]

    @torch.no_grad()
    def embed(self, tokens: list[int]) -> Array:
        if self._head.has(EMBEDDING):
            return self.tensor(f"{EMBEDDING}.weight")[tokens].float()
        table = self._target.model.get_input_embeddings()
        return table(torch.tensor(tokens, device=self._device)).float()

    def multiply(self, module: str, rows: Array) -> Array:
        product = linear(rows.to(self._dtype), self.tensor(f"{module}.weight")).float()
        return product + self._tensors.get(f"{module}.bias", 0)

    @torch.no_grad()
    def score(self, module: str, rows: Array, texts: Sequence[Sequence[int]]) -> Array:
        if self._head.has(module):
            return self.multiply(module, rows)
        return self._target.model.get_output_embeddings()(rows.to(self._dtype)).float()

    def part(self, layer: int, part: Any, rows: Array, spans: Sequence[Span]) -> Array:
        prefix = f"model.layers.{layer}."
        if isinstance(part, Attention):
            return self._attention(part, f"{prefix}self_attn.", rows, spans)
        if isinstance(part, Experts):
            return self._experts(part, prefix, rows)
        result = self._mlp(part, prefix + part.module, rows)
        return result * self.multiply(prefix + part.gate, rows).sigmoid() if part.gate else result

    def _mlp(self, part: GatedMlp, module: str, rows: Array) -> Array:
        gates, ups = (self.multiply(f"{module}.{name}_proj", rows) for name in ("gate", "up"))
        return self.multiply(f"{module}.down_proj", ACT2FN[part.activation](gates) * ups)

    def _experts(self, part: Experts, prefix: str, rows: Array) -> Array:
        shares, chosen = self.multiply(prefix + part.router, rows).softmax(-1).topk(part.chosen)
        if part.normalised:
            shares = shares / shares.sum(-1, keepdim=True)
        result = torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            own, places = (chosen == expert).nonzero(as_tuple=True)
            mixed = self._mlp(part.each, f"{prefix}{part.each.module}.{expert}", rows[own])
            result[own] += shares[own, places, None] * mixed
        return result

    def _attention(self, part: Attention, prefix: str, rows: Array, spans: Sequence[Span]) -> Array:
        def heads(name: str, count: int) -> Array:
            return self.multiply(f"{prefix}{name}_proj", rows).view(len(rows), count, -1)

        positions = torch.tensor([p for span in spans for p in span.positions], device=self._device)
        queries, gates = heads("q", part.heads).tensor_split([part.head_dim], dim=-1)
        queries = self._turned(part, f"{prefix}q_norm", queries, positions).to(self._dtype)
        if part.reads is None:
            keys = self._turned(part, f"{prefix}k_norm", heads("k", part.kv_heads), positions)
            both = torch.cat([keys, heads("v", part.kv_heads)], dim=-1).to(self._dtype)
            stored = self._store.layer(0, part.kv_heads, both.shape[-1], both)
            stored[:, [slot for span in spans for slot in span.slots]] = both.transpose(0, 1)
        else:
            memory = self._target.memory
            stored = (memory.near if part.is_near else memory.far).layers[part.reads]

        results, end = [], 0
        for span in spans:
            own = slice((end := end + len(span.tokens)) - span.wanted, end)
            mixed = self._attend(part, queries[own], stored, span).float()
            results.append(mixed * gates[own].sigmoid() if part.gated else mixed)
        return self.multiply(f"{prefix}o_proj", torch.cat(results).flatten(1))

    def _attend(self, part: Attention, queries: Array, stored: Array, span: Span) -> Array:
        """For the span's wanted rows: [row][head][dim]."""
        last = torch.tensor(span.positions[-span.wanted :])[:, None]
        first = (
            (last + 1 - part.window).clamp(min=0)
            if part.window
            else last.clamp(max=self._head.earliest)
        )
        seen = torch.arange(int(first.min()), int(last.max()) + 1)
        pages = torch.tensor(span.near.pages if part.is_near and span.near else span.pages)
        slots = pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
        both = stored[:, slots.to(stored.device)].to(self._device)
        keys, values = both.tensor_split([part.head_dim], dim=-1)
        visible = ((first <= seen) & (seen <= last)).to(self._device)
        return attend_to(queries.transpose(0, 1), keys, values, visible, Terms(part.scale, 0))

    def _turned(self, part: Attention, norm: str, heads: Array, positions: Array) -> Array:
        if self._head.has(norm):
            heads = rms_norm(heads, self.tensor(f"{norm}.weight"), self._head.architecture)
        if not part.rope:
            return heads
        angles = (positions + self._head.lead)[:, None, None] * self._frequencies(part.rope)
        cos, sin = part.rope.amplitude * angles.cos(), part.rope.amplitude * angles.sin()
        one, other, rest = heads.tensor_split([angles.shape[-1], 2 * angles.shape[-1]], dim=-1)
        return torch.cat([one * cos - other * sin, other * cos + one * sin, rest], dim=-1)

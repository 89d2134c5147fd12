"""A head's arithmetic in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm
from transformers.activations import ACT2FN

from specrouter.backends.batch import Terms
from specrouter.backends.heads.states import States
from specrouter.backends.kv_store import KvStore
from specrouter.backends.transformers.attention import attend_to
from specrouter.backends.transformers.executor import TorchExecutor
from specrouter.models.executor import PAGE_SIZE, Array, Capacity, Span
from specrouter.models.heads.head import EMBEDDING
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.feed_forward import Experts, GatedMlp
from specrouter.models.parts.part import Part
from specrouter.models.parts.tensors import Tensors
from specrouter.models.placement import HeadPlacement


class TorchPieces:
    def __init__(self, placement: HeadPlacement, capacity: Capacity, target: TorchExecutor) -> None:
        head, device = placement.source, torch.device(placement.device)
        self._head, self._target, self._device = head, target, device
        self._dtype = getattr(torch, placement.spec.dtype)
        self.scratch_pages = range(capacity.pages, capacity.pages + head.scratch_pages)
        self._store = KvStore(self.scratch_pages.stop)
        self._tensors = {
            name: torch.from_numpy(head.floats(name)).to(
                device, self._dtype if len(tensor.shape) > 1 else torch.float32
            )
            for name, tensor in head.tensors.items()
        }
        self._parts = {}
        for layer, part, tensors in head.lowered_parts():
            placed: Any = {n: torch.tensor(v, device=device) for n, v in tensors.vectors.items()}
            self._parts[layer, id(part)] = replace(tensors, vectors=placed)
        self._frequencies = cache(lambda rope: torch.tensor(rope.frequencies, device=device))
        shape = capacity.pages * PAGE_SIZE, head.state_width
        stored = torch.empty(shape, dtype=torch.bfloat16, device=device)
        self.states = States(head.taps, head.has_kv, stored)

    def tensor(self, name: str) -> Array:
        self._head.tensor(name)  # It says what is missing.
        return self._tensors[name]

    @torch.no_grad()
    def embed(self, tokens: list[int]) -> Array:
        scale = self._head.target.architecture.embedding_scale
        if self._head.has(EMBEDDING):
            return self.tensor(f"{EMBEDDING}.weight")[tokens].float() * scale
        table = self._target.model.get_input_embeddings()
        applied = getattr(table, "embed_scale", 1)  # Gemma's table scales its rows; Granite's not.
        return table(torch.tensor(tokens, device=self._device)).float() * (scale / applied)

    def multiply(self, module: str, rows: Array) -> Array:
        product = linear(rows.to(self._dtype), self.tensor(f"{module}.weight")).float()
        return product + self._tensors.get(f"{module}.bias", 0)

    @torch.no_grad()
    def score(self, module: str, rows: Array, texts: Sequence[Sequence[int]]) -> Array:
        if self._head.has(module):
            return self.multiply(module, rows)
        return self._target.model.get_output_embeddings()(rows.to(self._dtype)).float()

    def part(self, layer: int, part: Part, rows: Array, spans: Sequence[Span]) -> Array:
        return _PARTS[type(part)](self, part, self._parts[layer, id(part)], rows, spans, layer)

    def _project(self, tensors: Tensors, rows: Array) -> Array:
        return torch.cat([self.multiply(module, rows) for module in tensors.inputs], dim=-1)

    def _mlp(self, part: GatedMlp, tensors: Tensors, rows: Array, *_: object) -> Array:
        gates, ups = self._project(tensors, rows).chunk(2, dim=-1)
        result = self.multiply(tensors.output, ACT2FN[part.activation](gates) * ups)
        return result * self.multiply(tensors.gate, rows).sigmoid() if part.gate else result

    def _experts(self, part: Experts, tensors: Tensors, rows: Array, *_: object) -> Array:
        shares, chosen = self._project(tensors, rows).softmax(-1).topk(part.chosen)
        if part.normalised:
            shares = shares / shares.sum(-1, keepdim=True)
        result = torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            routed, places = (chosen == expert).nonzero(as_tuple=True)
            mixed = self._mlp(part.each, tensors.experts[expert], rows[routed])
            result[routed] += shares[routed, places, None] * mixed
        return result

    def _attention(
        self, part: Attention, tensors: Tensors, rows: Array, spans: Sequence[Span], layer: int
    ) -> Array:
        dim, norms = part.head_dim, tensors.vectors
        projected = self._project(tensors, rows).unflatten(1, (-1, dim))
        queries, made = projected.tensor_split([(1 + part.gated) * part.heads], dim=1)
        positions = torch.tensor([p for span in spans for p in span.positions], device=self._device)
        queries, gates = queries.reshape(len(rows), part.heads, -1).tensor_split([dim], dim=-1)
        queries = self._turned(part, norms["query_norm"], queries, positions).to(self._dtype)
        if part.reads is None:
            keys, values = made.chunk(2, dim=1)
            keys = self._turned(part, norms["key_norm"], keys, positions)
            both = torch.cat([keys, values], dim=-1).to(self._dtype)
            stored = self._store.layer(layer, part.kv_heads, both.shape[-1], both)
            for span in (span for span in spans if span.fork >= 0):
                by_page = stored[:, :-1].unflatten(1, (-1, PAGE_SIZE))
                by_page[:, span.slots[0] // PAGE_SIZE] = by_page[:, span.fork]
            stored[:, [slot for span in spans for slot in span.slots]] = both.transpose(0, 1)
        else:
            memory = self._target.memory
            stored = (memory.local if part.is_local else memory.global_).layers[part.reads]

        if not any(span.wanted for span in spans):
            return rows[:0]
        results, end = [], 0
        for span in spans:
            wanted = slice((end := end + len(span.tokens)) - span.wanted, end)
            mixed = self._attend(part, queries[wanted], stored, span).float()
            results.append(mixed * gates[wanted].sigmoid() if part.gated else mixed)
        return self.multiply(tensors.output, torch.cat(results).flatten(1))

    def _attend(self, part: Attention, queries: Array, stored: Array, span: Span) -> Array:
        """For the span's wanted rows: [row][head][dim]."""
        last = torch.tensor(span.positions[-span.wanted :])[:, None]
        first = last.clamp(max=self._head.earliest)
        if part.window:
            first = first.maximum(last + 1 - part.window)
        if self._head.sees_ahead:
            last = torch.full_like(last, span.positions[-1])
        seen = torch.arange(int(first.min()), int(last.max()) + 1)
        pages = torch.tensor(span.local.pages if part.is_local and span.local else span.pages)
        slots = pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
        both = stored[:, slots.to(stored.device)].to(self._device)
        keys, values = both.tensor_split([part.head_dim], dim=-1)
        visible = ((first <= seen) & (seen <= last)).to(self._device)
        return attend_to(queries.transpose(0, 1), keys, values, visible, Terms(part.scale, 0))

    def _turned(self, part: Attention, gains: Array, heads: Array, positions: Array) -> Array:
        if len(gains):
            heads = rms_norm(heads, gains.shape, gains, self._head.architecture.norm_epsilon)
        if not part.rope:
            return heads
        angles = (positions + self._head.lead)[:, None, None] * self._frequencies(part.rope)
        cos, sin = part.rope.amplitude * angles.cos(), part.rope.amplitude * angles.sin()
        one, other, rest = heads.tensor_split([angles.shape[-1], 2 * angles.shape[-1]], dim=-1)
        return torch.cat([one * cos - other * sin, other * cos + one * sin, rest], dim=-1)


_PARTS: dict[type[Part], Callable[..., Array]] = {
    Attention: TorchPieces._attention,
    GatedMlp: TorchPieces._mlp,
    Experts: TorchPieces._experts,
}

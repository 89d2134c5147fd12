"""A gated delta-net layer over our states and near pages, in place of transformers' own cache."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from specrouter.backends.transformers.attention import Paging
from specrouter.models.architecture import DeltaNet
from specrouter.models.executor import PAGE_SIZE, Near

_CHUNK = 64  # Rows solved together. The work within a chunk grows with its square.


def paged_delta_net(
    module: Any, hidden_states: torch.Tensor, *, paging: Callable[[], Paging], **_: Any
) -> Any:
    """A span at a time, each replaying the rows that its state has yet to take in."""
    _far, batch, memory, mixers, _attend = paging()
    net, stream = mixers[module.layer_idx], hidden_states[0]
    assert isinstance(net, DeltaNet)
    gates = torch.cat([module.in_proj_b(stream), module.in_proj_a(stream)], dim=-1)
    channels = module.in_proj_qkv(stream)
    [kept] = memory.near.write(
        module.layer_idx, batch.on(stream.device), channels[None], gates[None]
    )
    inputs = torch.cat([channels, gates], dim=-1)
    empty = (
        stream.new_zeros((net.heads, net.key_dim, net.value_dim), dtype=torch.float32),
        inputs.new_zeros((net.taps - 1, inputs.shape[1])),
    )
    matrices, tails = memory.states(module.layer_idx, *empty)

    mixed = []
    for span, own in zip(
        batch.spans, inputs.split([len(s.tokens) for s in batch.spans]), strict=True
    ):
        near = span.near or Near(span.pages)
        state, tail = empty if near.state < 0 else (matrices[near.state], tails[near.state])
        replayed = range(near.base, span.positions[0])
        slots = [near.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in replayed]
        rows = torch.cat([tail, kept[slots], own])
        terms, count = _terms(module, net, rows), len(slots) + len(own)
        settled = near.settle - near.base if near.into >= 0 else 0
        results = []
        for first, end in pairwise(sorted({*range(0, count, _CHUNK), settled, count})):
            result, state = _chunk(state, *(term[:, first:end] for term in terms))
            results.append(result)
            if end == settled:
                matrices[near.into], tails[near.into] = state, rows[end : end + len(tail)]
        mixed.append(torch.cat(results, dim=1)[:, len(slots) :].transpose(0, 1))
    heads = torch.cat(mixed).to(stream.dtype).reshape(-1, net.value_dim)
    gated = module.norm(heads, module.in_proj_z(stream).reshape(heads.shape))
    return module.out_proj(gated.reshape(1, len(stream), -1))


def _terms(module: Any, net: DeltaNet, rows: torch.Tensor) -> list[torch.Tensor]:
    """Queries, keys, values, rates and log decays, each [head][row][...], of all but the tail."""
    channels, gates = rows.float().tensor_split([net.channels], dim=-1)
    windows, weights = channels.unfold(0, net.taps, 1), module.conv1d.weight[:, 0].float()
    convolved = functional.silu((windows * weights).sum(-1))
    pairs, values = convolved.tensor_split([2 * net.key_heads * net.key_dim], dim=-1)
    pairs = pairs.view(-1, 2, net.key_heads, net.key_dim)
    pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + 1e-6)
    queries, keys = pairs.repeat_interleave(net.heads // net.key_heads, dim=2).unbind(1)
    rates, steps = gates[net.taps - 1 :, :, None].chunk(2, dim=1)
    steps = functional.softplus(steps + module.dt_bias[:, None])
    terms = (
        queries * net.key_dim**-0.5,
        keys,
        values.view(-1, net.heads, net.value_dim),
        rates.sigmoid(),
        -module.A_log.float().exp()[:, None] * steps,
    )
    return [term.transpose(0, 1) for term in terms]


def _chunk(state: torch.Tensor, *terms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The results and the new state. Each row's change depends on those before it, linearly."""
    queries, keys, values, rates, decays = terms
    since = decays.cumsum(1)  # The log of the decay since `state`.
    fading = (since - since.mT).tril().exp().tril()  # [head][to][from]
    wished = rates * (values - since.exp() * (keys @ state))
    overlaps = rates * fading * (keys @ keys.mT)
    changes = torch.linalg.solve_triangular(overlaps, wished, upper=False, unitriangular=True)
    results = since.exp() * (queries @ state) + (fading * (queries @ keys.mT)) @ changes
    return results, since[:, -1:].exp() * state + (keys * fading[:, -1, :, None]).mT @ changes

"""A gated delta-net layer over our states and local pages, in place of transformers' own cache."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from specrouter.backends.transformers.attention import Paging
from specrouter.models.executor import PAGE_SIZE, Local
from specrouter.models.parts.delta_net import DeltaNet

_CHUNK = 64  # Rows solved together. The work within a chunk grows with its square.


def paged_delta_net(
    module: Any, hidden_states: torch.Tensor, *, paging: Callable[[], Paging], **_: Any
) -> Any:
    """A span at a time, each replaying the rows that its state has yet to take in."""
    _global, batch, memory, mixers, _attend = paging()
    net, stream = mixers[module.layer_idx], hidden_states[0]
    assert isinstance(net, DeltaNet)
    channels, scales, gates = _project(module, stream)
    [kept] = memory.local.write(
        module.layer_idx, batch.on(stream.device), channels[None], gates[None]
    )
    inputs = torch.cat([channels, gates], dim=-1)
    shape = net.state._replace(tail=(net.taps - 1, inputs.shape[1]))  # Nothing is padded here.
    matrices, tails = memory.states(module.layer_idx, shape, inputs)
    empty = matrices.new_zeros(shape.matrices), tails.new_zeros(shape.tail)

    mixed, counts = [], [len(span.tokens) for span in batch.spans]
    for span, added in zip(batch.spans, inputs.split(counts), strict=True):
        local = span.local or Local(span.pages)
        state, tail = empty if local.state < 0 else (matrices[local.state], tails[local.state])
        replayed = range(local.base, span.positions[0])
        slots = [local.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in replayed]
        rows = torch.cat([tail, kept[slots], added])
        terms, count = _terms(module, net, rows), len(slots) + len(added)
        stored_at = local.until - local.base if local.into >= 0 else 0
        results = []
        for first, end in pairwise(sorted({*range(0, count, _CHUNK), stored_at, count})):
            result, state = _chunk(state, *(term[:, first:end] for term in terms))
            results.append(result)
            if end == stored_at:
                matrices[local.into], tails[local.into] = state, rows[end : end + len(tail)]
        mixed.append(torch.cat(results, dim=1)[:, len(slots) :].transpose(0, 1))
    heads = torch.cat(mixed).to(stream.dtype).reshape(-1, net.value_dim)
    gated = module.norm(heads, scales.reshape(heads.shape))
    return module.out_proj(gated.reshape(1, len(stream), -1))


def _project(module: Any, stream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The convolution's channels, the outputs' gates, and the heads' rates and decays."""
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next
        joined = module.in_proj_qkvz(stream[None]), module.in_proj_ba(stream[None])
        *three, scales, b, a = (
            x[0].flatten(1) for x in module.fix_query_key_value_ordering(*joined)
        )
        return torch.cat(three, dim=-1), scales, torch.cat([b, a], dim=-1)
    gates = torch.cat([module.in_proj_b(stream), module.in_proj_a(stream)], dim=-1)
    return module.in_proj_qkv(stream), module.in_proj_z(stream), gates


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

"""Launches the sampling kernels. Nothing here waits for the device."""

from collections.abc import Sequence

import torch

from specrouter.backends.batch import upload
from specrouter.backends.triton.launch import block, on, programs
from specrouter.sampling.fused import choice, distances, filters, scores
from specrouter.sampling.fused.lines import Table

# Tokens of one program. With 128,000 a single row is 63 programs, and adding up their tallies takes
# each of them no more reading than its own block does.
_BLOCK = 2048
_WARPS = 8


def choose(table: Table, logits: torch.Tensor) -> torch.Tensor:
    """`choice.elect`'s results."""
    lines, vocabulary = table.lines, logits.shape[1]
    size = min(_BLOCK, block(vocabulary))
    grid = count, blocks = len(lines), programs(vocabulary, size)
    most, stages = max(line.ranks for line in lines), list[int]()
    if any(line.top_k for line in lines):
        stages += range(filters.STAGES)
    if any(line.top_p < 1 for line in lines):
        stages += range(filters.STAGES, 2 * filters.STAGES)

    words = upload(torch.from_numpy(table.words()), logits.device)
    row_scores, peaks = logits.new_empty((count, blocks * size)), logits.new_empty((*grid, 2))
    tallies = logits.new_empty((count, 2 * filters.STAGES, blocks, filters.LIMITS))
    found = logits.new_empty((count, 2 * filters.STAGES), dtype=torch.int32)
    nominees = logits.new_empty((*grid, 1 + 2 * most))
    results = logits.new_empty((count, 3 + 2 * most))
    each, rows = {"BLOCK": size, "num_warps": _WARPS}, (logits, logits.stride(0))
    filtered = (words, row_scores, peaks, tallies, found)
    with on(logits.device):
        scores.mask(grid, words, *rows, row_scores, peaks, VOCABULARY=vocabulary, **each)
        if edited := max(line.edited for line in lines):
            scores.edit(
                (count, programs(edited, size)), words, row_scores, SIZE=blocks * size, **each
            )
        if any(line.temperature for line in lines):
            scores.find_peaks(grid, row_scores, peaks, **each)
        for stage in stages:
            filters.tally(grid, *filtered, stage, BLOCKS=block(blocks), **each)
        choice.nominate(grid, *filtered, nominees, most, BLOCKS=block(blocks), **each)
        choice.elect(
            (count,),
            *(words, *rows, peaks, nominees, results, most, blocks),
            VOCABULARY=vocabulary,
            BLOCKS=block(blocks),
        )
    return results


def measure(pairs: Sequence[tuple[torch.Tensor, torch.Tensor, float]]) -> torch.Tensor:
    """Each is a drafter's logits, its verifier's and a temperature, and gives a `Divergence`."""
    drafters, verifiers, temperatures = zip(*pairs, strict=True)
    vocabulary = len(verifiers[0])
    results = torch.empty((len(pairs), 2), device=verifiers[0].device)
    with on(results.device):
        distances.measure(
            (len(pairs),),
            *(torch.stack(drafters), torch.stack(verifiers)),
            *(upload(torch.tensor(temperatures, dtype=torch.float32), results.device), results),
            VOCABULARY=vocabulary,
            BLOCK=min(2 * _BLOCK, block(vocabulary)),
            num_warps=2 * _WARPS,
        )
    return results

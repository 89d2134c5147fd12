"""Counts the GPU path's kernel launches and tensor operations. It needs no GPU.

Every operation that reaches torch's dispatcher counts, allocations and views too. A family's figure
is what its costliest layer adds to a decoding pass. Sampling's is for a whole pass, at temperature
1 with top-k and top-p.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Before anything imports Triton.

from specrouter.backends.triton.launch import Kernel
from specrouter.models.pool import Model
from specrouter.sampling.dispatch import draw_pass, has_kernels
from specrouter.sampling.draws import Chooser, Draw, rows_of
from specrouter.sampling.rules import SharedNoise
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from tests import tiny
from tests.gpu import executors

REQUESTS = (1, 32)


@contextmanager
def counted(dry: bool = False) -> Iterator[list[str]]:
    """The name of each launch and operation. With `dry`, kernels are counted and not run."""
    names, launch = list[str](), Kernel.launch

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    def counting(kernel: Kernel, *arguments: Any) -> None:
        names.append(kernel.name)
        if not dry:
            with _disable_current_modes():  # The interpreter makes copies of its own.
                launch(kernel, *arguments)

    with patch.object(Kernel, "launch", counting), Counting():
        yield names


def per_layer(executor: Any) -> int:
    """Outside any graph. A pass with a fork has one more."""
    whole, tokens = executor.model, list(range(20))

    def count(*more: object) -> int:
        executor.model = replace(whole, layers=[*whole.layers, *more])
        with counted(dry=True) as names:
            executor.forward([tiny.span(tokens, 19, 20, [0, 1])])
        executor.model = whole
        return len(names)

    return max(map(count, whole.layers)) - count()


def per_pass(model: Model, requests: int) -> int:
    def draw(seed: int) -> Draw:
        sampling = Sampling(temperature=1, top_k=40, top_p=0.9)
        chooser = Chooser(Sampler(sampling, 1, frozenset()), SharedNoise(sampling, seed))
        return Draw(chooser, [1], rows_of([1], 1))

    if not has_kernels(model):
        raise SystemExit("The sampling kernels failed their check.")
    logits = torch.randn(requests, model.vocabulary, device=executors.DEVICE)
    wishes = [(draw(row), range(row, row + 1)) for row in range(requests)]
    with counted() as names:
        answers = draw_pass(wishes, logits, model)
    assert all(
        proposal.token in row.topk(40).indices
        for [proposal], row in zip(answers, logits, strict=True)
    )
    return len(names)


def count_all(scratch: Path) -> dict[str, dict[str, int]]:
    layers = {}
    for name in tiny.TRITON_FAMILIES:
        executor = executors.load(tiny.save(tiny.family(name), scratch / name))
        layers[name] = per_layer(executor)
    model = Model(executor.placement, executor, tiny.VOCABULARY)
    sampling = {str(requests): per_pass(model, requests) for requests in REQUESTS}
    return {"per_layer": layers, "sampling_per_pass": sampling}


def main(as_json: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        counts = count_all(Path(scratch))
    if as_json:
        print(json.dumps(counts))
        return
    for name, count in counts["per_layer"].items():
        print(f"A layer of {name}: {count}")
    for requests, count in counts["sampling_per_pass"].items():
        print(f"Sampling for {requests}: {count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)  # typer would need pydantic.
    parser.add_argument("--json", action="store_true")
    main(parser.parse_args().json)

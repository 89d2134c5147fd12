"""Without a GPU, Triton's interpreter stands in. Import this before anything imports Triton."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@contextmanager
def interpreted() -> Iterator[None]:
    from specrouter.backends import graphs

    with pytest.MonkeyPatch.context() as patch:
        if not GPU:
            from tests.gpu import interpreter

            interpreter.tighten(patch)
            patch.setattr(graphs, "BUCKETS", (1, 4, 16))
        yield

"""The GPU's path. Without a GPU it runs on the CPU, with the kernels in Triton's interpreter."""

import os
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
collect_ignore_glob = [] if find_spec("triton") else ["test_*"]


@pytest.fixture(autouse=True, scope="module")
def _triton():
    from specrouter.backends import graphs

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            from tests.gpu import interpreter

            interpreter.tighten(patch)
            patch.setattr(graphs, "BUCKETS", (1, 4, 16))
        yield

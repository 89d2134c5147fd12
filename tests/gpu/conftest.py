"""The GPU's path. Without a GPU it runs on the CPU, with the kernels in Triton's interpreter."""

from importlib.util import find_spec

import pytest

from tests.gpu.device import interpreted

collect_ignore_glob = [] if find_spec("triton") else ["test_*"]


@pytest.fixture(autouse=True, scope="module")
def _triton():
    with interpreted():
        yield

"""llama.cpp's source, in the folder that LLAMA_CPP names."""

import os
from pathlib import Path

import pytest


def folder():
    if not os.environ.get("LLAMA_CPP") and not os.environ.get("NEED_PROGRAMS"):
        pytest.skip("LLAMA_CPP does not name llama.cpp's source")
    return Path(os.environ["LLAMA_CPP"])

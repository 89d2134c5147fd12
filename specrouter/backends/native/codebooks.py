"""Gives the native code the codebooks of GGUF's IQ types, which the gguf package has."""

from functools import cache

import numpy as np

from specrouter.backends.native import _core


@cache
def load_codebook(dtype: str) -> None:
    """If the type has one."""
    if dtype in _core.CODEBOOK_TYPES:
        import gguf

        kind = getattr(gguf.quants, dtype)
        kind.init_grid()
        ranks = np.searchsorted(kind.grid_map, kind.grid.ravel())
        _core.fill_codebook(dtype, ranks.astype(np.uint8))

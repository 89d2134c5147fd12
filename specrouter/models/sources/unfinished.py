"""Notices a file of weights whose download has not finished.

Many downloaders give a file its full size at once, and what has not come yet reads as zeros.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from specrouter.errors import SetupError

Extent = tuple[int, int]  # A tensor's bytes in its file, as [start, end).

# No working model has a quarter of one of these at zero. It may have so of others: merges clear a
# layer's outputs, an expert may be dead, and some layers never read their keys and values.
_NEVER_EMPTY = re.compile(
    r"(?:^|\.)(?:(?:self_attn|mlp)\.(?:q|qkv|gate|up|gate_up)_proj|c_attn|c_fc|embed_tokens|wte)"
    r"\.weight$|^(?:lm_head|token_embd|output|blk\.\d+\.(?:attn_q|attn_qkv|ffn_(?:gate|up)\w*))"
    r"\.weight$"
)
# It is the last tensor of most files. Where gains are stored less one, an untrained model has
# zeros there, but then it has them in its layers' norms too.
_FINAL_NORM = re.compile(r"(?:^output_norm|model\.norm)\.weight$")
_LAYER_NORM = re.compile(r"\.(?:attn_norm|input_layernorm)\.weight$")
_SAMPLES, _SAMPLE_BYTES = 8, 256


def check_finished(path: Path, extents: Mapping[str, Extent]) -> None:
    """It reads a few bytes of each tensor, so it can miss a gap that is smaller than a layer."""
    if max((end for _, end in extents.values()), default=0) > path.stat().st_size:
        raise SetupError(f"{path} is cut short, or corrupt; download it again")
    with path.open("rb") as file:
        norms = (extent for name, extent in extents.items() if _LAYER_NORM.search(name))
        has_gains = any(not _is_zero(file, *extent) for extent in norms)
        for name, (start, end) in extents.items():
            if start + 4 > end:
                continue
            if _NEVER_EMPTY.search(name):
                empty = _is_zero(file, end - (end - start) // 4, end)
            else:
                empty = has_gains and bool(_FINAL_NORM.search(name)) and _is_zero(file, start, end)
            if empty:
                raise SetupError(
                    f"{path} has zeros in place of its tensor {name!r:.80}, as a download that "
                    "is unfinished does; let it finish, or download it again"
                )


def _is_zero(file: BinaryIO, start: int, end: int) -> bool:
    for offset in range(start, end, (end - start) // _SAMPLES + 1):
        file.seek(offset)
        if any(file.read(min(_SAMPLE_BYTES, end - offset))):
            return False
    return True

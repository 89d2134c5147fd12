"""How kernels read a `Line`."""

import triton.language as tl

from specrouter.backends.triton.launch import inlined
from specrouter.sampling.fused.lines import Line

WORDS = tl.constexpr(len(Line._fields))


def _place(name: str) -> tl.constexpr:
    return tl.constexpr(Line._fields.index(name))


SOURCE, RANKS, GIVEN, TOP_K = map(_place, ("source", "ranks", "given", "top_k"))
MASK, EDITS, EDITED = map(_place, ("mask", "edits", "edited"))
KEY_LOW, KEY_HIGH, TEMPERATURE = map(_place, ("key_low", "key_high", "temperature"))
TOP_P, FLOOR, REPETITION = map(_place, ("top_p", "floor", "repetition"))


@inlined
def real(words: tl.tensor) -> tl.tensor:
    return tl.load(words).to(tl.float32, bitcast=True)

"""Gumbel noise that is a pure function of a key and a token id, on any device."""

import hashlib
from functools import lru_cache

import numpy as np

from specrouter.models.arrays import namespace
from specrouter.models.executor import Array

# SplitMix64's constants, as signed numbers because torch has no unsigned 64-bit arithmetic.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
LUCKY_NOISE, LEAST_NOISE = 6.94, -2.82  # Only a lucky token's is above the first. None is below.
_LUCKY_BITS = 2**54  # Below this lies one draw in 1,024.
_PIECE = 16384  # Tokens at a time, so that their bits stay in the cache.


def key_of(*parts: int | str) -> int:
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def uniform(key: int) -> float:
    """One number in [0, 1)."""
    return key % 2**53 / 2**53


def gumbel(key: int, like: Array) -> Array:
    """One finite draw for each entry of the row `like`, on its device."""
    xp = namespace(like)
    return gumbel_of(key, xp.arange(len(like), dtype=xp.int64, device=like.device))


def gumbel_of(key: int, tokens: Array) -> Array:
    """Those of `gumbel`'s draws that belong to these tokens."""
    xp, bits = namespace(tokens), tokens * STRIDE
    bits += key
    for shift, multiplier in ROUNDS:
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= multiplier
    draws = xp.asarray((bits >> 32) & (2**32 - 1), dtype=xp.float32)
    # The draws are 1 − u, strictly inside (0, 1): float32 is finest near 0, and so in the upper
    # tail of the noise, which is what lets a rare token win.
    draws = xp.clip((draws + 0.5) * 2.0**-32, None, 1 - 2.0**-24)
    return -xp.log(-xp.log1p(-draws))


@lru_cache(maxsize=1024)  # Each level of a chain asks about the same positions.
def lucky_tokens(key: int, vocabulary: int) -> Array:
    """The few with the most noise, found on the CPU without any logarithm."""
    strides = np.arange(_PIECE, dtype=np.uint64) * np.uint64(STRIDE % 2**64)
    found = []
    for first in range(0, vocabulary, _PIECE):
        bits = strides[: vocabulary - first] + np.uint64((key + first * STRIDE) % 2**64)
        for shift, multiplier in ROUNDS:
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(multiplier % 2**64)
        found.append(first + (bits < _LUCKY_BITS).nonzero()[0])
    return np.concatenate(found)

"""The hidden states that a target leaves for a head.

They lie in the slots of the target's KV pages. So they roll back, branch, and enter the prefix
cache as its KV does, and a head can catch up at any time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specrouter.models.executor import PAGE_SIZE, Array, Span


@dataclass
class States:
    taps: tuple[int, ...]  # As a head's.
    whole: bool  # Otherwise only the wanted rows' are ever read.
    # [slot][tap × width] in bfloat16, since a stream can overflow float16. numpy holds the bits.
    stored: Array

    def read(self, slots: list[int]) -> Array:
        rows = self.stored[slots]
        if isinstance(rows, np.ndarray):
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.float()

    def write(self, slots: list[int], rows: Array) -> None:
        if isinstance(rows, np.ndarray):
            rows = (rows.view(np.uint32) + 0x8000) >> 16
        else:
            rows = rows.to(self.stored)
        self.stored[slots, : rows.shape[1]] = rows

    def keep(self, spans: Sequence[Span], rows: Array) -> None:
        """Those of a whole pass."""
        self.write([slot for span in spans for slot in span.slots], rows)
        for span in (span for span in spans if span.fork >= 0):
            (page, offset), first = divmod(span.slots[0], PAGE_SIZE), span.fork * PAGE_SIZE
            self.stored[page * PAGE_SIZE :][:offset] = self.stored[first : first + offset]

"""A head as an executor: it finds each row's state, and keeps the guesses that later rows need."""

from collections.abc import Sequence

import numpy as np

from specrouter.backends.heads.states import States
from specrouter.models.arrays import to_host
from specrouter.models.executor import PAGE_SIZE, Array, Executor, HiddenStates, Span
from specrouter.models.heads.head import Head, Pieces, Rows


class HeadExecutor:
    """A row's guess is not ready in the same pass, so only a span's first row may need one."""

    promise = "up to rounding"

    def __init__(self, head: Head, pieces: Pieces, states: States, target: Executor) -> None:
        self.backend = target.backend
        self.device = target.device.partition(",")[0]
        self.states = states
        self._head = head
        self._pieces = pieces

    def forward(self, spans: Sequence[Span]) -> Array:
        head, pieces = self._head, self._pieces
        rows, texts = Rows([], [], [], []), []
        before: list[int] = []  # For each row, the slot of its state.
        scored: list[int] = []  # Among the wanted rows, those that the caller wants.
        guessed: dict[int, int] = {}  # The slots that get a guess, each with its wanted row.
        for span in spans:
            pages, known = span.hidden or HiddenStates(span.pages, span.positions[-1])
            count = max(1, span.wanted) if head.has_kv else len(span.tokens)
            rows.spans.append(span._replace(wanted=count))
            rows.tokens.extend(span.tokens)
            rows.depths.extend(max(0, position - known) for position in span.positions)
            rows.wanted.extend(range(len(rows.tokens) - count, len(rows.tokens)))
            before += (_slot(pages, max(0, position - 1)) for position in span.positions)
            scored += range(len(rows.wanted) - span.wanted, len(rows.wanted))
            texts += [span.text] * span.wanted
            if span.positions[-1] >= known:  # The target has yet to write there.
                guessed[_slot(pages, span.positions[-1])] = len(rows.wanted) - 1

        stored = self.states.read(before)
        states = stored[:, : head.guess_width]
        if true := [row for row, depth in enumerate(rows.depths) if not depth]:
            states[true] = head.enter(pieces, stored[true])
        hidden, guesses = head.run(pieces, rows, states)
        if guessed:
            self.states.write(list(guessed), guesses[list(guessed.values())])
        if not scored:
            return np.zeros((0, head.architecture.vocabulary), np.float32)
        depths = [rows.depths[rows.wanted[row]] for row in scored]
        logits = head.score(pieces, hidden[scored], depths, texts)
        return np.asarray(logits) if self.device == "cpu" else logits

    def trial(self) -> Array:
        """The logits of a draft from made-up states, which reads every matrix. It writes to the
        first page."""
        self.states.stored[:PAGE_SIZE] = 0
        depth = min(self._head.depth, PAGE_SIZE - 1)
        spans = [
            Span([1], [p], [p], [0], 1, hidden=HiddenStates([0], 1)) for p in range(1, depth + 1)
        ]
        return np.concatenate(to_host([self.forward([span]) for span in spans]))


def _slot(pages: list[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

"""What `draws.draw_all` does, with the same answers, for all the wishes of a pass at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from specrouter.models.arrays import beside, to_host
from specrouter.models.executor import Array
from specrouter.sampling.divergence import Divergence
from specrouter.sampling.draws import LIKELIEST, NOT_FINITE, Draw, Scoring, believed, measured
from specrouter.sampling.fused import launches
from specrouter.sampling.fused.lines import Line, Table
from specrouter.sampling.logprobs import FLOOR, Logprob
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.rules import SharedNoise

_LARGEST, _WEIGHT, _GIVEN = range(3)  # Columns of a line's result. Values and tokens follow.
_VALUES, _TOKENS = slice(3, None, 2), slice(4, None, 2)


class _Begun(NamedTuple):
    wish: Draw | Scoring
    rows: range  # Of the logits,
    lines: slice  # of the results,
    pairs: slice  # and of the divergences.


class Drawing:
    """It launches its work as it is made. `fetch` waits for that."""

    def __init__(self, wishes: Sequence[tuple[Draw | Scoring, range]], logits: Array) -> None:
        """Each wish comes with its rows of `logits`."""
        self._rows, self._table = logits.unbind(), Table(logits.shape[1])
        self._pairs: list[tuple[Array, Array, float]] = []
        self._begun: list[_Begun | Exception] = []
        for wish, rows in wishes:
            try:
                self._begun.append(self._begin(wish, rows))
            except Exception as error:
                self._begun.append(error)
        self._pending: list[Array] = []  # What the host needs.
        if self._table.lines:
            results = launches.choose(self._table, logits)
            self._pending = [results, *([launches.measure(self._pairs)] if self._pairs else ())]

    def fetch(self) -> list[Any]:
        """Each wish's answer or error, after one wait for the device."""
        fetched: list[Array] = to_host(self._pending) if self._pending else []
        results, distances, *_ = [*fetched, None, None]
        with np.errstate(invalid="ignore"):
            return [
                each if isinstance(each, Exception) else self._finish(each, results, distances)
                for each in self._begun
            ]

    def _begin(self, wish: Draw | Scoring, rows: range) -> _Begun:
        lines: list[Line] = []
        pairs, alternatives, given = [], None, [-1] * len(rows)
        if isinstance(wish, Scoring):
            alternatives, given = wish.alternatives, wish.tokens
        else:
            sampler, rule = wish.chooser.sampler, wish.chooser.rule
            assert isinstance(rule, SharedNoise)
            count, temperature = LIKELIEST if wish.drafting else 1, _temperature(wish)
            for source, row in zip(rows, wish.rows, strict=True):
                key = rule.key(row.position + 1) if temperature else 0
                lines.append(self._table.describe(source, count, sampler, wish.tokens, row, key))
            alternatives = None if wish.drafting else wish.chooser.logprobs
            for i in measured(wish):
                ours, theirs = self._rows[rows[i]], cast(Array, wish.below[i].logits)
                theirs = theirs if theirs.device == ours.device else beside(theirs, ours)
                pairs.append((theirs, ours, temperature))
        if alternatives is not None:
            lines += (Line(r, max(1, alternatives), t) for r, t in zip(rows, given, strict=True))
        return _Begun(wish, rows, _added(self._table.lines, lines), _added(self._pairs, pairs))

    def _finish(self, begun: _Begun, results: Array, distances: Array) -> Any:
        wish, rows, lines = begun.wish, begun.rows, results[begun.lines]
        if not np.isfinite(lines[:, _LARGEST].max()):
            return FloatingPointError(NOT_FINITE)
        if isinstance(wish, Scoring):
            return _logprobs(wish.tokens, lines[:, _GIVEN], lines, wish.alternatives)
        drawn, plain = lines[: len(rows)], lines[len(rows) :]
        tokens = drawn[:, _TOKENS][:, 0].astype(int).tolist()
        proposals = [
            Proposal(token, 1.0, self._rows[row]) for token, row in zip(tokens, rows, strict=True)
        ]
        if wish.drafting:
            values, likely = drawn[:, _VALUES][:, :LIKELIEST], drawn[:, _TOKENS][:, :LIKELIEST]
            leads = np.exp((values - values[:, :1]) * (_temperature(wish) or 1))
            proposals = list(map(believed, proposals, leads / drawn[:, _WEIGHT, None], likely))
        elif wish.chooser.logprobs is not None:
            logprobs = _logprobs(tokens, drawn[:, _GIVEN], plain, wish.chooser.logprobs)
            proposals = [
                p._replace(logprob=logprob) for p, logprob in zip(proposals, logprobs, strict=True)
            ]
        for place, i in enumerate(measured(wish), begun.pairs.start):
            proposals[i] = proposals[i]._replace(divergence=Divergence(*distances[place].tolist()))
        return proposals


def _temperature(draw: Draw) -> float:
    sampling = draw.chooser.sampler.sampling
    return 0.0 if sampling.greedy else sampling.temperature


def _added(whole: list[Any], more: list[Any]) -> slice:
    whole += more
    return slice(len(whole) - len(more), len(whole))


def _logprobs(tokens: list[int], logits: Array, plain: Array, count: int) -> list[Logprob]:
    """One formula gives a token's own and its entry among the likeliest, so they are equal."""
    values = np.column_stack([logits, plain[:, _VALUES][:, :count]])
    values = values - plain[:, _VALUES][:, :1] - np.log(plain[:, _WEIGHT, None])
    others = plain[:, _TOKENS][:, :count].astype(int).tolist()
    return [
        Logprob(token, chosen, tuple(zip(likely, top, strict=True)))
        for token, likely, (chosen, *top) in zip(
            tokens, others, values.clip(FLOOR, 0).tolist(), strict=True
        )
    ]

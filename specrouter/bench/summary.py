"""Each arm's figures under each traffic, and its ratios to the first arm's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specrouter.bench.results import Result, Turn

Row = dict[str, Any]


def decoding(result: Result) -> tuple[float, float]:
    """The tokens after the first piece, and the seconds that they took."""
    if len(result.pieces) < 2:
        return 0, 0
    return result.tokens - result.pieces[0][1], result.pieces[-1][0] - result.pieces[0][0]


def rate_ratio(
    ours: Sequence[tuple[float, float]], theirs: Sequence[tuple[float, float]]
) -> list[float] | None:
    """Of paired (amount, seconds): the ratio of the rates and, given enough, its 95% interval."""
    pairs = np.array([[*a, *b] for a, b in zip(ours, theirs, strict=True) if a[1] and b[1]])
    if not len(pairs):
        return None
    picks = np.random.default_rng(0).integers(len(pairs), size=(4000, len(pairs)))
    sums = np.concatenate([pairs.sum(axis=0)[None], pairs[picks].sum(axis=1)]).T
    ratios = sums[0] / sums[1] / (sums[2] / sums[3])
    interval = np.percentile(ratios[1:], [2.5, 97.5]).tolist() if len(pairs) > 2 else []
    return [float(ratios[0]), *interval]


def summarise(turns: Sequence[Turn], arms: Sequence[str], traffics: Sequence[str]) -> list[Row]:
    rows = []
    for traffic in traffics:
        by_arm = {
            arm: sorted(
                (t for t in turns if (t.arm, t.traffic) == (arm, traffic)), key=lambda t: t.block
            )
            for arm in arms
        }
        sound = [
            arm_turns for arm_turns in by_arm.values() if not any(turn.error for turn in arm_turns)
        ]
        for arm, arm_turns in by_arm.items():
            results = [result for turn in arm_turns for result in turn.results]
            row: Row = {"arm": arm, "traffic": traffic, "requests": len(results)}
            if errors := [result.error for result in results if result.error]:
                # What is left of a failing arm may be its easy requests, so it gets no figures.
                rows.append(row | {"failed": len(errors), "error": errors[0]})
            else:
                rows.append(row | _figures(arm_turns, results) | _against(arm_turns, sound[0]))
    return rows


def _figures(turns: list[Turn], results: list[Result]) -> Row:
    tokens, seconds = np.sum([decoding(result) for result in results], axis=0)
    gaps = [
        (at - before) / count
        for result in results
        for (before, _), (at, count) in zip(result.pieces, result.pieces[1:], strict=False)
        for _ in range(count)
    ]
    steps = sum(len(result.pieces[1:]) for result in results)
    accepted = sum(result.accepted for result in results)
    judged = accepted + sum(result.rejections for result in results)
    return {
        "tokens_per_second": tokens / seconds if seconds else None,
        "throughput": sum(result.tokens for result in results)
        / sum(turn.seconds for turn in turns),
        "first_token_ms": _percentiles(
            [result.pieces[0][0] for result in results if result.pieces]
        ),
        "between_tokens_ms": _percentiles(gaps),
        "tokens_per_step": tokens / steps if steps else None,
        "acceptance": accepted / judged if judged else None,
        "peak_bytes": max(turn.peak_bytes or 0 for turn in turns) or None,
    }


def _against(turns: list[Turn], reference: list[Turn]) -> Row:
    ours, theirs = ([r for turn in each for r in turn.results] for each in (turns, reference))

    def ratio(measure: Callable[[Result], tuple[float, float]], kind: str | None = None) -> Any:
        return rate_ratio(
            *([measure(r) for r in each if kind in (None, r.kind)] for each in (ours, theirs))
        )

    totals = (
        [(sum(r.tokens for r in t.results), t.seconds) for t in each] for each in (turns, reference)
    )
    return {
        "reference": reference[0].arm,
        "speedup": ratio(decoding),
        "speedup_by_kind": {
            kind: ratio(decoding, kind) for kind in dict.fromkeys(r.kind for r in ours)
        },
        "first_token_speedup": ratio(
            lambda result: (1, result.pieces[0][0] if result.pieces else 0)
        ),
        "throughput_ratio": rate_ratio(*totals),
        "identical": sum(a.text == b.text for a, b in zip(ours, theirs, strict=True)),
    }


def _percentiles(seconds: list[float]) -> list[float] | None:
    """p50, p95 and p99, in milliseconds."""
    return (1000 * np.percentile(seconds, [50, 95, 99])).tolist() if seconds else None


def cells(row: Row) -> dict[str, str]:
    """A row as people read it."""

    def number(key: str, form: str = ".1f", unit: float = 1) -> str:
        return "" if row[key] is None else format(row[key] / unit, form)

    def ratio(key: str) -> str:
        value, *interval = row[key] or [None]
        return (
            ""
            if value is None
            else f"{value:.2f}×" + (" ({:.2f}–{:.2f})".format(*interval) if interval else "")
        )

    def spread(key: str) -> str:
        return " / ".join(f"{ms:.0f}" for ms in row[key] or ())

    if "error" in row:
        return {"Failed": f"{row['failed']} of {row['requests']}: {row['error']}"}
    return {
        "Tokens/s after the first": number("tokens_per_second"),
        "Speed-up": ratio("speedup"),
        "Total tokens/s": number("throughput"),
        "Total, as a ratio": ratio("throughput_ratio"),
        "First token, ms: p50 / p95 / p99": spread("first_token_ms"),
        "First token, speed-up": ratio("first_token_speedup"),
        "Between tokens, ms: p50 / p95 / p99": spread("between_tokens_ms"),
        "Tokens a step": number("tokens_per_step", ".2f"),
        "Peak GB, whole process": number("peak_bytes", unit=1e9),
        "Identical": f"{row['identical']} of {row['requests']}",
    }

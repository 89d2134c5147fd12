"""A run as one HTML page, with its plots inside it."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from specrouter.bench.arms import fixed_length
from specrouter.bench.results import Turn
from specrouter.bench.summary import Row, cells, decoding

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>SpecRouter benchmark</title>
<style>
body { max-width: 1200px; margin: 2em auto; font: 14px system-ui, sans-serif }
th, td { padding: 4px 8px; border-bottom: 1px solid #ddd; text-align: right }
table { border-collapse: collapse } svg { width: 49%; height: auto }
</style>
<h1>SpecRouter benchmark</h1>
<p>{% for key, value in asked.items() %}{{ key }}: {{ value }}<br>{% endfor %}
<p>Ratios are to the first arm that did not fail, with 95% intervals from resampling the pairs.
{% for traffic, group in rows %}<h2>{{ traffic }}</h2><table>
<tr><th>Arm{% for column in columns %}<th>{{ column }}{% endfor %}
{% for arm, values in group %}<tr><th>{{ arm }}
{% for column in columns %}<td>{{ values.get(column, "") }}{% endfor %}{% endfor %}
</table>{% endfor %}
{% for plot in plots %}{{ plot | safe }}{% endfor %}
</html>
"""
# Names come from users, so they stay text: no dollar sign starts a formula.
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def page(asked: dict[str, Any], rows: list[Row], turns: Sequence[Turn]) -> str:
    traffics = list(dict.fromkeys(row["traffic"] for row in rows))
    with matplotlib.rc_context(STYLE):
        plots = [_svg(figure) for figure in _plots(rows, turns, traffics)]
    return (
        jinja2.Environment(autoescape=True)
        .from_string(_PAGE)
        .render(
            asked=asked,
            columns=list(dict.fromkeys(column for row in rows for column in cells(row))),
            rows=[(t, [(r["arm"], cells(r)) for r in rows if r["traffic"] == t]) for t in traffics],
            plots=plots,
        )
    )


def _plots(rows: list[Row], turns: Sequence[Turn], traffics: list[str]) -> Iterator[Figure]:
    sound = [row for row in rows if "error" not in row]
    first = [row for row in sound if row["traffic"] == traffics[0]]
    if not first:
        return
    axes = _axes(f"Speed-up by kind of prompt, {traffics[0]}", "", "Speed-up")
    kinds = list(first[0]["speedup_by_kind"])
    for place, row in enumerate(first):
        heights = [(row["speedup_by_kind"][kind] or [0])[0] for kind in kinds]
        axes.bar(
            np.arange(len(kinds)) + 0.8 * place / len(first),
            heights,
            0.8 / len(first),
            align="edge",
            label=row["arm"],
        )
    axes.set_xticks(np.arange(len(kinds)) + 0.4, kinds, rotation=20)
    yield axes.figure

    acceptance = _axes("Acceptance against context length", "Tokens of prompt", "Acceptance")
    latency = _axes("Latency against context length", "Tokens of prompt", "ms a token")
    for place, row in enumerate(first):
        results = [
            r
            for t in turns
            if (t.arm, t.traffic) == (row["arm"], row["traffic"])
            for r in t.results
        ]
        judged = [
            (r.prompt_tokens, r.accepted / n) for r in results if (n := r.accepted + r.rejections)
        ]
        timed = [(r.prompt_tokens, 1000 * d[1] / d[0]) for r in results if (d := decoding(r))[0]]
        for axes, points in ((acceptance, judged), (latency, timed)):
            if points:
                axes.plot(*zip(*points, strict=True), ".", color=f"C{place}", label=row["arm"])
    yield from (acceptance.figure, latency.figure)

    fixed = sorted(
        (k, i)
        for i, row in enumerate(first)
        if (k := fixed_length(row["arm"])) and row["tokens_per_second"]
    )
    acceptance = _axes("Acceptance against draft length", "Length", "Acceptance")
    latency = _axes("Latency against draft length", "Length", "ms a token")
    for drafter in dict.fromkeys(first[i]["arm"].rpartition(":")[0] for _, i in fixed):
        lengths, drafter_rows = zip(
            *((n, first[i]) for n, i in fixed if first[i]["arm"] == f"{drafter}:{n}"), strict=True
        )
        acceptance.plot(lengths, [row["acceptance"] for row in drafter_rows], "o-", label=drafter)
        latency.plot(
            lengths, [1000 / row["tokens_per_second"] for row in drafter_rows], "o-", label=drafter
        )
    yield from (acceptance.figure, latency.figure) if fixed else ()

    axes = _axes("Throughput against concurrency", "", "Tokens a second, prompts included")
    for arm in dict.fromkeys(row["arm"] for row in sound):
        points = [
            (traffics.index(row["traffic"]), row["throughput"])
            for row in sound
            if row["arm"] == arm
        ]
        axes.plot(*zip(*points, strict=True), "o-", label=arm)
    axes.set_xticks(range(len(traffics)), traffics)
    yield axes.figure


def _axes(title: str, x: str, y: str) -> Any:
    return Figure((6.4, 3.8), layout="constrained").add_subplot(title=title, xlabel=x, ylabel=y)


def _svg(figure: Figure) -> str:
    text, [axes] = io.StringIO(), figure.axes
    axes.set_ylim(bottom=0)
    if axes.has_data():
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]

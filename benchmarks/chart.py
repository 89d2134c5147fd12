"""The README's chart, from the summary.json of a `specrouter bench` run."""

import json
from pathlib import Path

import matplotlib
import typer
from matplotlib.figure import Figure

from specrouter.bench.report import STYLE


def main(summary: Path, labels: list[str], out: Path = Path("docs/images/speed.svg")) -> None:
    """Each label is ARM=TEXT."""
    speeds = {
        row["arm"]: row["tokens_per_second"] for row in json.loads(summary.read_text())["rows"]
    }
    arms, texts = zip(*(label.split("=", 1) for label in labels), strict=True)
    with matplotlib.rc_context(STYLE | {"svg.fonttype": "path"}):
        figure = Figure((7.5, 0.4 * len(arms) + 0.7), layout="constrained")
        axes = figure.add_subplot(xlabel="Tokens a second after the first")
        colours = ["#1f5fd6" if arm == "auto" else "#98a0b0" for arm in arms]
        axes.bar_label(axes.barh(texts, [speeds[arm] for arm in arms], color=colours), fmt=" %.1f")
        axes.invert_yaxis()
        figure.savefig(out, metadata=dict.fromkeys(("Creator", "Date")))


if __name__ == "__main__":
    typer.run(main)

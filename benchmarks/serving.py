"""`auto` against speculation off through a real server, and against servers that are running."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peer_servers import settle
from benchmarks.workload import by_kind
from specrouter.bench.peers import UrlArm
from specrouter.bench.results import Journal
from specrouter.bench.run import run
from specrouter.bench.summary import cells, summarise
from specrouter.bench.workload import Task, Traffic
from tests.live import serve_process

PEER = "NAME=URL, or NAME:off=URL for a SpecRouter's plain decoding. Ratios are to the first arm."


def main(
    prompts: Path,
    serve: Annotated[str, typer.Option(help="The arguments of `specrouter serve`.")] = "smollm2",
    peer: Annotated[list[str] | None, typer.Option(help=PEER)] = None,
    concurrency: list[int] | None = None,
    each: int = 4,
    max_tokens: int = 128,
    seed: int = 0,
) -> None:
    samples, began = by_kind(prompts, each, seed), time.perf_counter()
    tasks = [Task(i, s.category, s.messages, 0, max_tokens, 0) for i, s in enumerate(samples)]
    traffics = list(map(Traffic, concurrency or [1]))
    # With no prefix cache, neither arm gains from the other having gone first.
    with (
        serve_process(*serve.split(), "--no-prefix-cache") as (_, http),
        tempfile.TemporaryDirectory() as scratch,
    ):
        print(f"Ready in {time.perf_counter() - began:.1f} s")
        urls = dict(entry.split("=", 1) for entry in peer or ())
        urls |= dict.fromkeys(["off", "auto"], str(http.base_url))
        arms = {
            name: UrlArm(url, speculation="off" if name.endswith("off") else "auto")
            for name, url in urls.items()
        }
        journal = Journal(Path(scratch) / "results.jsonl", {})
        run(arms, traffics, tasks, journal, lambda _: settle(arms.values()))

    turns, loads = list(journal.turns.values()), list(map(str, traffics))
    rows = summarise(turns, list(arms), loads)
    for row in rows:
        print(f"\n{row['arm']}, {row['traffic']}")
        print("\n".join(f"  {figure}: {value}" for figure, value in cells(row).items()))
    if any("error" in row for row in rows):
        raise SystemExit("An arm failed, so the arms are not compared in pairs.")
    print("\nauto against each other arm")
    for other in list(arms)[:-1]:
        for row in summarise(turns, [other, "auto"], loads)[1::2]:
            shown = cells(row)
            ratios = ("Speed-up", "First token, speed-up", "Total, as a ratio", "Identical")
            print(f"  {other}, {row['traffic']}:", *(f"{r}: {shown.get(r)};" for r in ratios))


if __name__ == "__main__":
    typer.run(main)

"""The README's table: one model under SpecRouter and under other servers, which take turns."""

import json
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peer_servers import peer_server, settle
from benchmarks.workload import by_kind
from specrouter.bench.peers import UrlArm
from specrouter.bench.results import Journal
from specrouter.bench.run import run
from specrouter.bench.summary import Row, cells, summarise
from specrouter.bench.workload import Task, Traffic
from tests.live import serve_process

PEER = "NAME=COMMAND, without the model or the port. Repeat a name, and its best setting counts."


def main(
    prompts: Path,
    model: Path,
    draft: Path,
    peer: Annotated[list[str] | None, typer.Option(help=PEER)] = None,
    options: Annotated[str, typer.Option(help="More for `specrouter serve`.")] = "",
    each: int = 2,
    max_tokens: int = 128,
    clients: int = 1,
    seed: int = 0,
) -> None:
    samples, traffic = by_kind(prompts, each, seed), Traffic(clients)
    tasks = [Task(i, s.category, s.messages, 0, max_tokens, 0) for i, s in enumerate(samples)]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def serve(*pool: object) -> str:
            # With no prefix cache, no arm gains from another having gone first.
            arguments = *map(str, pool), "--no-prefix-cache", *shlex.split(options)
            _, http = stack.enter_context(serve_process(*arguments))
            return str(http.base_url)

        (scratch / "alone.toml").write_text(f"target.model = {json.dumps(str(model.absolute()))}")
        alone, drafted = serve(scratch / "alone.toml"), serve(model, "--draft", draft)
        arms = {
            given: UrlArm(
                stack.enter_context(
                    peer_server(f"{given.partition('=')[2]} -m {shlex.quote(str(model))}")
                )
            )
            for given in peer or ()
        }
        arms["Speculation off"] = UrlArm(alone, speculation="off")
        arms |= {"With no drafter": UrlArm(alone), "With the drafter": UrlArm(drafted)}
        journal = Journal(scratch / "results.jsonl", {})
        run(arms, [traffic], tasks, journal, lambda _: settle(arms.values()))

    def row(arm: str, against: str) -> Row:
        found = summarise(list(journal.turns.values()), [against, arm], [str(traffic)])[-1]
        if "error" in found:
            raise SystemExit(f"{arm} failed: {found['error']}")
        return found

    speed, ratio = ("tokens_per_second", "Speed-up")
    if clients > 1:
        speed, ratio = "throughput", "Total, as a ratio"
    settings: dict[str, list[str]] = {}
    for given in peer or ():
        settings.setdefault(given.partition("=")[0], []).append(given)
    fastest = {n: max(s, key=lambda a: row(a, a)[speed]) for n, s in settings.items()}
    soonest = {
        n: max(s, key=lambda a, s=s: row(a, s[0])["first_token_speedup"][0])
        for n, s in settings.items()
    }
    titles = [f"÷ {name}" for name in fastest] + [f"First token ÷ {name}" for name in soonest]
    print("| | Tokens/s | ÷ off |", " | ".join([*titles, "The same text as off"]), "|")
    for arm in arms:
        off = cells(row(arm, "Speculation off"))
        shown = [f"{row(arm, arm)[speed]:.1f}", off[ratio]]
        shown += (cells(row(arm, best))[ratio] for best in fastest.values())
        shown += (cells(row(arm, best))["First token, speed-up"] for best in soonest.values())
        print("|", " | ".join([arm, *shown, off["Identical"]]), "|")


if __name__ == "__main__":
    typer.run(main)

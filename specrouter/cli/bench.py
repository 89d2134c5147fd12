"""`specrouter bench`"""

import hashlib
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from specrouter.bench import workload
from specrouter.bench.lineup import arms_named
from specrouter.bench.results import Journal
from specrouter.bench.run import run
from specrouter.bench.summary import Row, cells, summarise
from specrouter.cli import flags
from specrouter.cli.flags import option
from specrouter.cli.terminal import printable
from specrouter.engine.options import Options
from specrouter.errors import SetupError
from specrouter.files import check_writable, write_text
from specrouter.library import SpecRouter
from specrouter.profiling.calibration import subject_of
from specrouter.profiling.prompts import BUILT_IN, read_prompts

_ARM_HELP = (
    "Repeatable: off, auto, fixed (lengths 3, 5 and 7), chains (each one), drafters such as "
    "135m:3,360m:5, transformers, transformers-assisted, or NAME=URL. Ratios are to the first. "
    "By default off, fixed and auto."
)
_ARMS_A_TABLE = 3


def bench(
    pool: flags.Pool = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    prompts: flags.Prompts = None,
    out: Annotated[Path, option("--out", "A folder for the results. A run there goes on.")] = Path(
        "bench-results"
    ),
    arm: Annotated[list[str] | None, option("--arm", _ARM_HELP)] = None,
    requests: Annotated[
        int | None,
        option("--requests", "For each arm. By default 12, or two for each client.", min=1),
    ] = None,
    max_tokens: Annotated[int, option("--max-tokens", "For each answer.", min=1)] = 128,
    temperature: Annotated[float, option("--temperature", "0 is greedy.", min=0)] = 0.0,
    concurrency: Annotated[
        list[int] | None,
        option("--concurrency", "Clients at once. Repeatable. By default 1.", min=1),
    ] = None,
    rate: Annotated[
        list[float] | None, option("--rate", "Poisson arrivals a second. Repeatable.", min=0.001)
    ] = None,
    context: Annotated[
        int,
        option("--context", "Lengthen each prompt to this many tokens, with the others.", min=0),
    ] = 0,
    seed: Annotated[int, option("--seed", "Chooses the prompts.")] = 0,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    kv_dtype: flags.KvDtype = "auto",
    hub_kernels: flags.HubKernels = False,
    kv_memory: flags.KvMemory = None,
    state_dir: flags.StateDir = None,
) -> None:
    """Compare speculation with plain decoding, fixed chains and other servers."""
    from specrouter.bench.report import page

    samples, clients = read_prompts(prompts or BUILT_IN), max(concurrency or [1])
    requests = requests or max(12, 2 * clients)
    if requests < clients:
        raise SetupError(
            f"{requests} requests cannot keep {clients} clients busy; raise --requests"
        )
    check_writable(out / "results.jsonl")
    traffics = [workload.Traffic(each) for each in concurrency or ([] if rate else [1])]
    traffics = list(
        dict.fromkeys([*traffics, *(workload.Traffic(rate=each) for each in rate or ())])
    )
    # With no prefix cache and no probes, no arm gains from another's turn or works during it.
    with SpecRouter(
        pool,
        target=target,
        drafts=draft or (),
        quantization=quantization,
        threads=threads,
        backend=backend,
        hub_kernels=hub_kernels,
        instruction_set=instruction_set,
        kv_dtype=kv_dtype,
        kv_memory=flags.optional_size(kv_memory),
        state_dir=state_dir,
        prefix_cache=False,
        probe=False,
        generation_config="none",  # Every arm must sample alike.
        max_running=max(Options.max_running, clients),
    ) as router:
        tokenizer, tasks = router.pool.tokenizer, list[workload.Task]()
        for index, sample in enumerate(workload.draw(samples, requests, seed)):
            if context:
                sample = workload.lengthened(sample, samples, tokenizer, context, index)
            prompt = workload.prompt_of(sample, tokenizer)
            length = len(workload.encoded(prompt, tokenizer))
            if length + max_tokens <= router.pool.context:
                tasks.append(
                    workload.Task(index, sample.category, prompt, length, max_tokens, temperature)
                )
        if not tasks:
            raise SetupError(
                f"no prompt and its answer fit {router.pool.context} tokens; lower --max-tokens"
            )
        subject = subject_of(router.pool)
        asked = {
            "pool": router.pool.spec.name,
            "machine": subject.machine,
            "requests": f"{len(tasks)} of {requests} fit the context",
            "max_tokens": max_tokens,
            "temperature": temperature,
            "digest": hashlib.sha256(ascii((subject, tasks)).encode()).hexdigest()[:16],
        }
        journal = Journal(out / "results.jsonl", asked)
        arms = arms_named(arm or ["off", "fixed", "auto"], router)
        with Progress(console=Console(stderr=True), transient=True) as progress:
            bar = progress.add_task("Benchmarking", total=len(tasks) * len(arms) * len(traffics))
            run(arms, traffics, tasks, journal, lambda done: progress.advance(bar, done))

    turns = list(journal.turns.values())
    rows = summarise(turns, list(arms), list(map(str, traffics)))
    write_text(out / "summary.json", json.dumps({"asked": asked, "rows": rows}, indent=2) + "\n")
    write_text(out / "report.html", page(asked, rows, turns))
    console = Console(markup=False, highlight=False, emoji=False)
    for traffic in map(str, traffics):
        shown = [row for row in rows if row["traffic"] == traffic]
        for first in range(0, len(shown), _ARMS_A_TABLE):
            console.print(_table(traffic, shown[first : first + _ARMS_A_TABLE]))
    console.print(
        f"{asked['requests']}. Wrote {out / 'report.html'} and summary.json.", soft_wrap=True
    )
    if any("error" in row for row in rows):
        raise typer.Exit(1)


def _table(title: str, rows: list[Row]) -> Table:
    table, columns = Table("", *(row["arm"] for row in rows), title=title), list(map(cells, rows))
    for figure in dict.fromkeys(name for column in columns for name in column):
        table.add_row(figure, *(printable(column.get(figure, "")) for column in columns))
    return table

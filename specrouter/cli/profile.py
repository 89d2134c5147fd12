"""`specrouter profile`"""

import random
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from specrouter.cli import flags
from specrouter.cli.flags import option
from specrouter.engine.offline import answer_all
from specrouter.engine.options import Options
from specrouter.engine.request import Request
from specrouter.errors import RequestError, SetupError
from specrouter.files import check_writable
from specrouter.intake.checks import Prompt, build_request
from specrouter.library import load_pool
from specrouter.models.pool import Pool
from specrouter.models.pool_file import choose_pool
from specrouter.profiling.calibration import subject_of
from specrouter.profiling.prompts import BUILT_IN, read_prompts
from specrouter.profiling.samples import Sample
from specrouter.profiling.survey import survey
from specrouter.routing.agreement import band
from specrouter.routing.cost import Load
from specrouter.routing.planner import Plan, Planner
from specrouter.routing.profile import Profile
from specrouter.routing.profile_file import write_profile
from specrouter.speculation.drafters.roster import STANDING

_ROWS_SHOWN = (1, 2, 4, 6, 8, 12, 16, 32)
_CHAINS_SHOWN = 8


def profile(
    pool: flags.Pool = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    prompts: flags.Prompts = None,
    out: Annotated[Path | None, option("--out", "By default, where `serve` will find it.")] = None,
    max_prompts: Annotated[int, option("--max-prompts", "A longer file is sampled.", min=1)] = 16,
    max_tokens: Annotated[int, option("--max-tokens", "For each answer.", min=1)] = 48,
    temperature: Annotated[
        list[float] | None, option("--temperature", "Repeatable. By default 0 and 0.8.", min=0)
    ] = None,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    kv_dtype: flags.KvDtype = "auto",
    hub_kernels: flags.HubKernels = False,
    state_dir: flags.StateDir = None,
) -> None:
    """Measure a pool before it is deployed, and write its profile."""
    options = Options(
        threads=threads,
        backend=backend,
        hub_kernels=hub_kernels,
        instruction_set=instruction_set,
        kv_dtype=kv_dtype,
        state_dir=state_dir,
    )
    spec = choose_pool(pool, target, draft or (), quantization)
    samples = read_prompts(prompts or BUILT_IN)
    if len(samples) > max_prompts:
        samples = random.Random(0).sample(samples, max_prompts)
    path = out or options.stored("profiles", spec.name)
    check_writable(path)
    temperatures = temperature or [0.0, 0.8]

    loaded = load_pool(spec, options)
    requests = _requests_for(loaded, samples, temperatures, max_tokens)
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Profiling", total=2 * len(requests))
        tick = partial(progress.advance, task)
        measured = survey(loaded, partial(answer_all, loaded, options, requests, tick), tick)
    write_profile(path, measured, subject_of(loaded))

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_latencies(measured), _pairs(measured))
    for each in sorted(set(map(band, temperatures))):
        ranked = Planner(measured, lookups=STANDING, heads=loaded.heads).rank(each, Load())
        console.print(_chains(ranked, each))
        console.print(_verdict(ranked), "\n", soft_wrap=True)
    used = len(requests) // len(temperatures)
    console.print(f"Wrote {path}, from {used} of {len(samples)} prompts.", soft_wrap=True)


def _requests_for(
    pool: Pool, samples: list[Sample], temperatures: list[float], max_tokens: int
) -> list[Request]:
    """One for each temperature and each sample that fits the context."""
    requests = []
    for seed, sample in enumerate(samples):
        prompt: Prompt = (
            sample.messages if pool.tokenizer.can_chat else sample.messages[-1]["content"]
        )
        for temperature in temperatures:
            try:
                request = build_request(
                    pool, prompt, temperature=temperature, seed=seed, speculation="off"
                )
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
            else:
                requests.append(replace(request, max_tokens=min(request.max_tokens, max_tokens)))
    if not requests:
        raise SetupError(f"no prompt fits the context of {pool.context} tokens; use shorter ones")
    return requests


def _latencies(measured: Profile) -> Table:
    rows = (
        [name, *(f"{measured.pass_ms(name, count):.1f}" for count in _ROWS_SHOWN)]
        for name in measured.latencies
    )
    return _table("Latency: milliseconds a pass, by rows", ["Model", *map(str, _ROWS_SHOWN)], rows)


def _pairs(measured: Profile) -> Table:
    rows = (
        [
            f"{drafter} → {verifier}",
            f"{each:g}",
            f"{pair.acceptance.value:.2f}",
            *(f"{d.value:.2f}" if d.weight else "" for d in (pair.total_variation, pair.kl)),
        ]
        for (drafter, verifier, each), pair in sorted(measured.pairs.items())
    )
    return _table("Agreement", ["Pair", "Temperature", "Acceptance", "TV", "KL"], rows)


def _chains(ranked: list[Plan], temperature: float) -> Table:
    rows = (
        [
            " → ".join(plan.chain),
            ", ".join(map(str, plan.lengths)),
            f"{plan.ms_per_token:.1f}",
            f"{_speedup(plan, ranked):.2f}×",
        ]
        for place, plan in enumerate(ranked)
        if place < _CHAINS_SHOWN or len(plan.chain) == 1
    )
    title = f"Chains at temperature {temperature:g}, predicted for one request"
    return _table(title, ["Chain", "Lengths", "ms a token", "Speed-up"], rows)


def _verdict(ranked: list[Plan]) -> str:
    speedup, chain = _speedup(ranked[0], ranked), " → ".join(ranked[0].chain)
    if speedup < 1.1:
        return (
            "Verdict: speculation does not pay on these prompts. The planner will mostly run the "
            "target alone; a smaller or closer drafter may do better."
        )
    pays = "pays" if speedup >= 1.5 else "pays a little"
    return f"Verdict: speculation {pays}. Expect about {speedup:.1f}× plain decoding, with {chain}."


def _speedup(plan: Plan, ranked: list[Plan]) -> float:
    return next(other for other in ranked if len(other.chain) == 1).ms_per_token / plan.ms_per_token


def _table(title: str, columns: list[str], rows: Iterable[list[str]]) -> Table:
    table = Table(columns[0], title=title)
    for column in columns[1:]:
        table.add_column(column, justify="right")
    for row in rows:
        table.add_row(*row)
    return table

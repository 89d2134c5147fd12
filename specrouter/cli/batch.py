"""`specrouter batch`"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from specrouter.batch.answering import answer_jobs, queue_size
from specrouter.batch.jobs import Job, read_jobs
from specrouter.batch.output import OutputFile, open_output
from specrouter.batch.preparing import Settings
from specrouter.cli import flags
from specrouter.cli.flags import option
from specrouter.engine.options import Options
from specrouter.errors import RequestError, SetupError
from specrouter.intake.sampling import RANGES, check_number
from specrouter.library import SpecRouter

log = logging.getLogger(__name__)


def batch(
    file: Annotated[
        Path, typer.Argument(help="Prompts as text, CSV, TSV or JSON, or an OpenAI batch file.")
    ],
    out: Annotated[
        Path, option("--out", "Gets a line of JSON for each. If it exists, the batch goes on.")
    ],
    pool: flags.PoolOption = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    temperature: Annotated[
        float | None, option("--temperature", "0 is greedy, and the default for prompts.", min=0)
    ] = None,
    seed: flags.Seed = None,
    quiet: Annotated[bool, option("--quiet", "Print only warnings.")] = False,
    max_running: Annotated[
        int, option("--max-running", "The most requests that run at once.", min=1)
    ] = Options.max_running,
    max_model_len: flags.MaxModelLen = None,
    kv_memory: flags.KvMemory = None,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    kv_dtype: flags.KvDtype = "auto",
    hub_kernels: flags.HubKernels = False,
    state_dir: flags.StateDir = None,
) -> None:
    """Answer a file of prompts or requests. After an interruption, run it again to go on."""
    if quiet:
        logging.getLogger("specrouter").setLevel(logging.WARNING)
    jobs = read_jobs(file)
    settings = _checked(Settings(system, max_tokens, temperature, seed), jobs)
    with (
        open_output(out, file, jobs) as output,
        SpecRouter(
            pool,
            target=target,
            drafts=draft or (),
            quantization=quantization,
            max_running=max_running,
            max_queue=queue_size(max_running),
            max_model_len=max_model_len,
            kv_memory=flags.optional_size(kv_memory),
            threads=threads,
            backend=backend,
            instruction_set=instruction_set,
            kv_dtype=kv_dtype,
            hub_kernels=hub_kernels,
            state_dir=state_dir,
        ) as router,
    ):
        if settings.system and not router.pool.tokenizer.can_chat:
            raise SetupError(f"{router.pool.spec.name} has no chat template; leave out --system")
        try:
            _answer(router, settings, output, len(jobs), quiet)
        except KeyboardInterrupt:
            log.warning("Stopped. The answers so far are in %s; the same command goes on", out)
            raise
    log.info("Answered %d of %d, in %s", len(jobs) - output.errors, len(jobs), out)
    if output.errors:
        log.warning('%s has an "error" in %d of its %d lines', out, output.errors, len(jobs))


def _checked(settings: Settings, jobs: list[Job]) -> Settings:
    """An option's mistake must not become the error of every line."""
    for name in ("temperature", "seed"):
        if (value := getattr(settings, name)) is not None:
            check_number(f"--{name}", value, *RANGES[name])
    if jobs[0].index is not None:
        return replace(settings, temperature=settings.temperature or 0.0)
    if settings.system:
        raise RequestError("a file of requests has its own system messages; leave out --system")
    return settings


def _answer(
    router: SpecRouter, settings: Settings, output: OutputFile, total: int, quiet: bool
) -> None:
    output.begin(settings.digest(router))
    missing = output.missing
    if done := total - len(missing):
        log.info("Going on: %d of %d are done already", done, total)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), disable=quiet) as progress:
        task = progress.add_task("Answering", total=total, completed=done)
        for job, line in answer_jobs(router, missing, settings):
            output.append(job, line)
            progress.advance(task)
    output.finish()

"""`specrouter generate`"""

import time
from collections import Counter
from itertools import cycle
from typing import Annotated

import typer
from rich.console import Console

from specrouter.cli import flags
from specrouter.cli.flags import option
from specrouter.cli.terminal import printable
from specrouter.intake.checks import Prompt
from specrouter.library import SpecRouter
from specrouter.speculation.drafters.roster import levels_of

_COLOURS = ("yellow", "red", "green", "cyan", "magenta", "blue")


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    pool: Annotated[str | None, option("--pool", flags.POOL_HELP)] = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    max_tokens: Annotated[
        int | None, option("--max-tokens", "By default, until the answer ends.", min=1)
    ] = None,
    temperature: Annotated[float, option("--temperature", "0 is greedy.", min=0)] = 0.0,
    seed: Annotated[int | None, option("--seed", "Makes a sampled answer repeatable.")] = None,
    colour: Annotated[
        bool, option("--colour", "Colour each token by the level that proposed it.")
    ] = False,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    hub_kernels: flags.HubKernels = True,
    state_dir: flags.StateDir = None,
) -> None:
    """Stream one chat answer, then show the chain used and its speed."""
    with SpecRouter(
        pool,
        target=target,
        drafts=draft or (),
        quantization=quantization,
        threads=threads,
        backend=backend,
        hub_kernels=hub_kernels,
        instruction_set=instruction_set,
        state_dir=state_dir,
    ) as router:
        chat = router.pool.tokenizer.can_chat
        asked: Prompt = [{"role": "user", "content": prompt}] if chat else prompt
        levels = levels_of(router.pool)[:-1]
        colours = dict(zip(levels, cycle(_COLOURS))) if colour else {}
        times, tokens = [], Counter[str]()
        for output in router.stream(
            asked, max_tokens=max_tokens, temperature=temperature, seed=seed
        ):
            times.append(time.perf_counter())
            for proposer, text in output.proposers:
                tokens[proposer] += 1
                typer.secho(
                    printable(text), nl=False, fg=colours.get(proposer), color=colour or None
                )
    print()
    console = Console(style="dim", markup=False, highlight=False, soft_wrap=True)
    assert output.metrics
    for chain, steps in output.metrics.chains.most_common():
        console.print(f"Chain {' → '.join(chain)}: {steps} steps")
    speed = (
        f", {(tokens.total() - 1) / (times[-1] - times[0]):.1f} tokens/s after the first"
        if times[1:]
        else ""
    )
    console.print(f"{tokens.total()} tokens{speed}")
    for proposer, count in tokens.most_common() if colour else ():
        typer.secho(f"{proposer} proposed {count}", fg=colours.get(proposer), color=True)

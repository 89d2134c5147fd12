"""Speed at an agent's context: `auto` against off, peers, several agents, and a restart."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.long_prompts import KINDS, LongPrompts, Messages
from benchmarks.race import Race
from benchmarks.restart import measure_restart
from benchmarks.workload import ratio
from specrouter.bench.peers import UrlArm
from specrouter.bench.workload import Task
from specrouter.engine.options import Options
from specrouter.intake.checks import build_request
from specrouter.library import load_pool
from specrouter.models.pool_file import choose_pool
from tests.live import serve_process

PARTS = ("curve", "peer", "agents", "restart")
_AGENTS = 4


class Timing(NamedTuple):
    first_token_s: float
    token_s: float  # For each token after the first. NaN if the answers were too quick to overlap.


def curve(
    race: Race, conversations: dict[int, list[tuple[str, Messages]]], max_tokens: int
) -> None:
    """The arms take turns at every step, and each pays for its drafters' catch-up."""
    off, auto = race.arm("off"), race.arm()
    print("| Context | `auto` ÷ off | Tokens/s: off; `auto` | Each prompt |")
    for size, texts in conversations.items():
        for _, messages in texts:
            request = build_request(race.pool, messages, max_tokens=max_tokens, temperature=0)
            race.run([off, auto], [request])
        slow, fast = off.seconds[-len(texts) :], auto.seconds[-len(texts) :]
        tokens = sum(off.tokens[-len(texts) :])
        speeds = f"{tokens / sum(slow):.1f}; {tokens / sum(fast):.1f}"
        each = (f"{kind} {a / b:.2f}" for (kind, _), a, b in zip(texts, slow, fast, strict=True))
        print(f"| {size} | {ratio(slow, fast)} | {speeds} | {', '.join(each)} |", flush=True)
    print("auto's steps:", auto.metrics.report()["chains"])


def together(arm: UrlArm, conversations: Sequence[Messages], max_tokens: int) -> Timing:
    """Tokens are timed from when the last answer has begun until the first has ended."""

    def ask(messages: Messages) -> list[tuple[float, int]]:
        pieces: list[tuple[float, int]] = []
        task = Task(0, "", messages, 0, max_tokens, 0)
        arm.answer(task, lambda _, count: pieces.append((time.perf_counter(), count)))
        return pieces

    began = time.perf_counter()
    with ThreadPoolExecutor(len(conversations)) as threads:
        answers = list(threads.map(ask, conversations))
    start, end = max(each[0][0] for each in answers), min(each[-1][0] for each in answers)
    tokens = sum(count for each in answers for at, count in each if start < at <= end)
    return Timing(start - began, (end - start) / tokens if tokens else math.nan)


def take_turns(arms: dict[str, UrlArm], rounds: Sequence[Callable[[UrlArm], Timing]]) -> None:
    """Ratios are to the first arm."""
    timings: dict[str, list[Timing]] = {name: [] for name in arms}
    for number, measure in enumerate(rounds):
        for name in list(arms)[:: -1 if number % 2 else 1]:
            timings[name].append(measure(arms[name]))
    print("| Arm | First token, s | Speed-up | Tokens/s | Speed-up |")
    base_firsts, base_tokens = zip(*next(iter(timings.values())), strict=True)
    for name, measured in timings.items():
        firsts, tokens = zip(*measured, strict=True)
        print(
            f"| {name} | {sum(firsts) / len(firsts):.2f} | {ratio(base_firsts, firsts)} "
            f"| {len(tokens) / sum(tokens):.1f} | {ratio(base_tokens, tokens)} |",
            flush=True,
        )


def agents_on(messages: Messages, max_tokens: int, arm: UrlArm) -> Timing:
    """Each has its own last sentence, after a prompt that the server has cached."""
    *before, last = messages
    arm.answer(Task(0, "", messages, 0, 1, 0), lambda *_: None)
    endings = (f"{last['content']} You are agent {n} of {_AGENTS}." for n in range(_AGENTS))
    return together(arm, [[*before, {**last, "content": text}] for text in endings], max_tokens)


def main(
    spec_bench: Path,
    model: Annotated[str, typer.Option(help="For the curve and the agents.")],
    small: Annotated[str, typer.Option(help="The model for the peer and the restart.")],
    draft: list[str] | None = None,
    peer: Annotated[list[str] | None, typer.Option(help="URL of a server of `small`.")] = None,
    earlier: Annotated[str | None, typer.Option(help="URL of a SpecRouter with `model`.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(PARTS)}.")] = None,
    size: Annotated[list[int], typer.Option(help="For the curve.")] = (500, 1500, 3500, 7000),
    longest: Annotated[int, typer.Option(help="For the peer and the restart.")] = 7000,
    shared: Annotated[int, typer.Option(help="The agents' common prompt.")] = 3000,
    kind: list[str] = KINDS,
    each: Annotated[int, typer.Option(help="Prompts of each kind, at each size.")] = 1,
    max_tokens: int = 128,
    instruction_set: str | None = None,
    seed: int = 0,
) -> None:
    options = Options(instruction_set=instruction_set)
    pool = load_pool(choose_pool(None, model, draft or ()), options)
    prompts, parts = LongPrompts(spec_bench, pool.tokenizer), only or PARTS
    flags = ["--instruction-set", instruction_set] if instruction_set else []

    def texts_of(tokens: int) -> list[tuple[str, Messages]]:
        return [(k, prompts.make(k, tokens, seed + n)) for n in range(each) for k in kind]

    def start(servers: ExitStack, *arguments: str) -> str:
        return str(servers.enter_context(serve_process(*arguments, *flags))[1].base_url)

    print(pool.machine)
    if "curve" in parts:
        curve(Race(pool), {tokens: texts_of(tokens) for tokens in size}, max_tokens)
    if "peer" in parts:
        print(f"\nOne request at {longest} tokens")
        with ExitStack() as servers:
            arms = {url: UrlArm(url, ignore_eos=True) for url in peer or ()}
            for name, more in (("off", ()), ("off, int8 KV", ("--kv-dtype", "int8"))):
                url = start(servers, small, "--no-prefix-cache", *more)
                arms[name] = UrlArm(url, speculation="off", ignore_eos=True)
            alone = partial(together, max_tokens=max_tokens)
            take_turns(
                arms, [partial(alone, conversations=[text]) for _, text in texts_of(longest)]
            )
    if "agents" in parts:
        print(f"\n{_AGENTS} requests on one prompt of {shared} tokens, with speculation off")
        with ExitStack() as servers:
            urls = ({"earlier": earlier} if earlier else {}) | {"this": start(servers, model)}
            arms = {n: UrlArm(url, speculation="off", ignore_eos=True) for n, url in urls.items()}
            text = prompts.make("essay", shared, seed)
            take_turns(arms, [partial(agents_on, text, max_tokens // 2)] * 4 * each)
    if "restart" in parts:
        print(f"\n{measure_restart([small, *flags], longest)}")


if __name__ == "__main__":
    typer.run(main)

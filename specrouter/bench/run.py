"""Has the arms take turns at each block of requests."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import psutil

from specrouter.bench.arms import Arm
from specrouter.bench.results import Journal, Result, Turn
from specrouter.bench.workload import Task, Traffic
from specrouter.errors import first_line

_WATCH_S = 0.2  # Between looks at memory. More would take time from the arm.


def run(
    arms: Mapping[str, Arm],
    traffics: list[Traffic],
    tasks: list[Task],
    journal: Journal,
    tick: Callable[[int], None],
) -> None:
    """`tick` is told of the requests that are done, or were before."""
    cold = set(arms)
    for traffic in traffics:
        for number, block in enumerate(traffic.blocks(tasks)):
            names = list(arms)
            # A block is measured whole again if any arm lacks it, so that pairs stay close in time.
            done = all(journal.has(name, str(traffic), number) for name in names)
            for name in names[number % len(names) :] + names[: number % len(names)]:
                if not done:
                    if name in cold:
                        cold.remove(name)
                        _ask(arms[name], replace(block[0], prompt="Hello", max_tokens=8))
                    journal.add(
                        Turn(name, str(traffic), number, *_turn(arms[name], traffic, block))
                    )
                tick(len(block))


def _turn(arm: Arm, traffic: Traffic, block: list[Task]) -> tuple[float, int | None, list[Result]]:
    results: list[tuple[Result, float]] = []
    places = threading.Semaphore(len(block) if traffic.rate else traffic.clients)
    complete, began, peak = threading.Event(), time.perf_counter(), 0

    def client(task: Task) -> None:
        results.append((_ask(arm, task), time.perf_counter()))
        places.release()
        if len(results) == len(block):
            complete.set()

    def send() -> None:
        for task, gap in zip(block, traffic.gaps(block), strict=True):
            time.sleep(gap)
            places.acquire()
            threading.Thread(target=client, args=(task,), daemon=True).start()

    threading.Thread(target=send, daemon=True).start()
    while True:
        with suppress(psutil.Error):
            peak = max(peak, arm.process.memory_info().rss if arm.process else 0)
        if complete.wait(_WATCH_S):
            ordered = sorted((result for result, _ in results), key=lambda result: result.index)
            return max(ended for _, ended in results) - began, peak or None, ordered


def _ask(arm: Arm, task: Task) -> Result:
    result, began = Result(task.index, task.kind, task.prompt_tokens), time.perf_counter()

    def hear(text: str, tokens: int) -> None:
        result.pieces.append((time.perf_counter() - began, tokens))
        result.text += text
        result.tokens += tokens

    try:
        known = arm.answer(task, hear)
    except Exception as error:
        return replace(result, error=first_line(error)[:300])
    return replace(result, **known)

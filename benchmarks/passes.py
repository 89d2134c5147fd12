"""The target's pass by rows, against the time to read its weights once."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import typer

from specrouter import Options
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.models import machine
from specrouter.models.executor import PAGE_SIZE, Span
from specrouter.models.sources.known import open_source

ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 128)


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    quantization: str = "none",
    instruction_set: str | None = None,
    context: int = 256,
    repeats: int = 15,
) -> None:
    cpu, instruction_set = open_cpu(machine.cores(), instruction_set)
    pages = (context + max(ROWS)) // PAGE_SIZE + 1
    executor = NativeExecutor.load(open_source(model, Options().memo), quantization, pages, cpu)
    matrices = executor.weights.matrices()

    def run(start: int, rows: int) -> None:
        places = list(range(start, start + rows))
        logits = executor.forward([Span(places, places, places, list(range(pages)), min(rows, 16))])
        np.argmax(logits, axis=1)

    run(0, context)
    arms: dict[str, Callable[[], object]] = {"read": lambda: [m.stream() for m in matrices]}
    arms |= {f"{rows} rows": partial(run, context, rows) for rows in ROWS}
    times: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(repeats):
        for name, arm in arms.items():
            began = time.perf_counter()
            arm()
            times[name].append(1000 * (time.perf_counter() - began))

    speed = sum(matrix.bytes for matrix in matrices) / median(times["read"]) / 1e6
    print(
        f"{machine.processor()}, {instruction_set}, context {context}, reading at {speed:.0f} GB/s"
    )
    print("| Pass | ms | ÷ read | ÷ 1 row |")
    for name, ms in times.items():
        ratios = (f"{np.median(np.divide(ms, times[base])):.2f}" for base in ("read", "1 rows"))
        print(f"| {name} | {median(ms):.1f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    typer.run(main)

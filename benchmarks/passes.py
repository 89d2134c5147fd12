"""The target's pass by rows, against the time to read the weights that one row uses."""

import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import typer

from benchmarks.shapes import source
from specrouter import Options
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models import machine
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.local_limits import LocalLimits
from specrouter.models.parts.feed_forward import Experts
from specrouter.models.sources.known import open_source

ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 128)


class Reader:
    """Reads every weight once, and of each layer's experts as many as a row chooses."""

    def __init__(self, executor: NativeExecutor) -> None:
        layers = executor.weights.source.architecture.layers
        self._experts = next((p for p in layers[-1].parts if isinstance(p, Experts)), None)
        self._matrices = [
            (int(found[1]) if (found := re.search(r"experts\.(\d+)\.", names[0])) else None, matrix)
            for names, stack in executor.weights.stacks.items()
            for matrix in stack
        ]
        self.bytes = 0

    def __call__(self) -> None:
        experts = self._experts
        used = {None, *(random.sample(range(experts.count), experts.chosen) if experts else ())}
        matrices = [matrix for expert, matrix in self._matrices if expert in used]
        self.bytes = sum(matrix.bytes for matrix in matrices)
        for matrix in matrices:
            matrix.stream()


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    quantization: str = "none",
    instruction_set: str | None = None,
    context: int = 256,
    repeats: int = PAGE_SIZE,  # A recurrent layer's work goes round once a page.
    scratch: Path | None = None,
) -> None:
    cpu, instruction_set = open_cpu(machine.cores(), instruction_set)
    # Each arm's request: the rows of a pass, and how many of them it keeps.
    steps = {f"{rows} rows": (rows, 1) for rows in ROWS}
    steps |= {"5 rows, all kept": (5, 5), "5 rows, 3 rolled back": (5, 2)}
    pages = len(steps) * ((context + max(ROWS) + 5 * repeats) // PAGE_SIZE + 2)
    with tempfile.TemporaryDirectory() as folder:
        opened = open_source(source(model, scratch or Path(folder)), Options().memo)
        mixers = [mixer for mixer in opened.architecture.mixers.values() if mixer.is_local]
        limits = LocalLimits(max(m.window for m in mixers), len(steps)) if mixers else None
        capacity = Capacity(pages, *((limits.pages, limits.states) if limits else (pages, 0)))
        executor = NativeExecutor.load(opened, quantization, capacity, cpu)
    cache = KvCache({"model": "model"}, pages, limits and {"model": limits})
    tokens = partial(random.choices, range(opened.architecture.vocabulary))

    def step(transcript: Transcript, rows: int, kept: int) -> None:
        before = len(transcript.tokens)
        transcript.extend(tokens(k=rows - 1))
        transcript.reserve(["model"], len(transcript.tokens))
        [span] = transcript.target.spans(len(transcript.tokens), min(rows, 16))
        np.argmax(executor.forward([span]), axis=1)
        transcript.advance("model", len(transcript.tokens))
        transcript.rollback(before + kept - 1)
        transcript.extend(tokens(k=1))
        transcript.commit()

    def begun() -> Transcript:
        transcript = Transcript(cache, prompt)
        transcript.resume()
        transcript.reserve(["model"], context)
        while (done := transcript.target.computed) < context - 1:
            end = min(done + 128, context - 1, transcript.target.farthest())
            executor.forward(transcript.target.spans(end, 0))
            transcript.advance("model", end)
        transcript.commit()
        return transcript

    prompt, read = tokens(k=context), Reader(executor)
    if limits and not limits.window:  # So long a draft would outrun a recurrence's pages.
        del steps[f"{ROWS[-1]} rows"]
    arms: dict[str, Callable[[], object]] = {"read": read}
    arms |= {name: partial(step, begun(), *sizes) for name, sizes in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(repeats):
        for name, arm in arms.items():
            began = time.perf_counter()
            arm()
            times[name].append(1000 * (time.perf_counter() - began))

    ms = {name: fmean(each) for name, each in times.items()}
    print(f"{machine.processor()}, {instruction_set}, context {context}")
    print(f"Reading {read.bytes / 1e9:.2f} GB at {read.bytes / ms['read'] / 1e6:.0f} GB/s")
    print("| Pass | ms | ÷ read | ÷ 1 row |")
    for name, each in ms.items():
        print(f"| {name} | {each:.1f} | {each / ms['read']:.2f} | {each / ms['1 rows']:.2f} |")


if __name__ == "__main__":
    typer.run(main)

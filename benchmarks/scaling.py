"""How many of 8 to 32 threads a step of decoding would keep busy. All figures are simulated.

The engine runs real steps on one thread, at a large model's shapes in Q4_K_M. Each loop is divided
as for many threads, and each task is timed. The longest path is then every loop's slowest thread,
plus all the time outside the loops, Python's included. It leaves out the limit of memory bandwidth.
"""

import heapq
import re
import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import typer
from transformers import AutoConfig

from benchmarks.shapes import SHAPES
from specrouter.backends.native import _core
from specrouter.backends.native.assembly import make_stores
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.backends.native.weights import Stack, Weights
from specrouter.intake.checks import build_request
from specrouter.models.executor import PAGE_SIZE, Array, Capacity, Span
from specrouter.models.families.known import describe
from specrouter.models.placement import Placement
from specrouter.models.pool import Model, Pool
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources.source import Source, Tensor, shapes_of
from specrouter.models.tokenizer import Tokenizer
from tests import ggufs, tiny

LOOP_US = 2.0  # Assumed, for starting a loop's threads and waiting for them.
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "seed": 0, "ignore_eos": True}
_LONGEST_STEP = 16  # In rows. Any longer pass is a prompt's.


class RandomSource(Source):
    config = tokenizer = fingerprint = None
    end_tokens, sampling, in_blocks = frozenset(), {}, True

    def __init__(self, name: str, **changes: Any) -> None:
        config = AutoConfig.for_model(**SHAPES[name] | changes)
        self.name, self.architecture = name, describe(name, config)
        self.tensors = {
            key: Tensor(Path(), ggufs.mixed(key) if len(shape) == 2 else "F32", shape)
            for key, shape in shapes_of(config).items()
        }

    def rows(self, name: str, types: Container[str]) -> Array:
        outputs, inputs = self.tensors[name].shape
        some = ggufs.random_rows(self.tensors[name].dtype, 4099, inputs, spread=inputs**-0.5)
        return np.resize(some, (outputs, some.shape[1]))

    def floats(self, name: str, rows: slice = slice(None)) -> Array:
        return np.ones(self.tensors[name].shape, np.float32)[rows]

    def prediction_layer(self) -> None:
        return None


class RepeatedWeights(Weights):
    """Every fourth layer has the same matrices. Those in between push them out of any cache."""

    def stack(self, *modules: str) -> Stack:
        return super().stack(*(re.sub(r"\d+", lambda n: str(int(n[0]) % 4), m) for m in modules))


class DecodingExecutor(NativeExecutor):
    """Passes over prompts are left out: what the KV holds does not change the time to read it."""

    def forward(self, spans: Sequence[Span]) -> Array:
        if len(spans[0].tokens) <= _LONGEST_STEP:
            return super().forward(spans)
        return np.zeros((spans[0].wanted, self.weights.source.architecture.vocabulary), np.float32)


def pool_of(target: str, drafter: str, context: int, cpu: _core.Cpu) -> Pool:
    size, models, limits = SHAPES[target]["vocab_size"], {}, {}
    pages = context // PAGE_SIZE + 8
    for name, shape in (("drafter", drafter), ("target", target)):
        source = RandomSource(shape, vocab_size=size, max_position_embeddings=context)
        spec = ModelSpec(name, shape, backend="native")
        placement = Placement(spec, source, {"cpu": 1}, packed_bits=_core.PACKED_BITS)
        capacity = Capacity(pages, pages, 0)
        if local := placement.limits:
            limits[name], capacity = local, Capacity(pages, local.pages, local.states)
        stores = make_stores(source.architecture, capacity, "auto")
        for page in range(pages * (name == "target")):  # Untouched memory reads too fast.
            stores.global_.write(page, bytes(stores.global_.page_bytes))
        executor = DecodingExecutor(RepeatedWeights(source, "none", cpu), stores)
        models[name] = Model(placement, executor, size)
    spec = PoolSpec(target, models["target"].placement.spec, (models["drafter"].placement.spec,))
    words = Tokenizer(tiny.tokenizer(), size, frozenset(), None)
    return Pool(spec, models, words, pages, context, "", limits)


@dataclass
class Simulated:
    work_ms: float  # On one thread.
    path_ms: float
    idle_ms: Counter[str]  # What each kind of loop adds to the path beyond an even share.


def slowest_thread_us(loop: _core.LoopTimes) -> float:
    """Each task goes to the first thread that is free."""
    ends = [0.0] * loop.threads
    for task_us in loop.task_us:
        heapq.heapreplace(ends, ends[0] + task_us)
    return max(ends) + LOOP_US * (loop.threads > 1)


def simulate_step(bench: tiny.Bench, cpu: _core.Cpu, threads: int) -> Simulated:
    cpu.simulate(threads)
    cpu.take_times()
    began = time.perf_counter()
    bench.scheduler.run_round()
    work_ms = outside_ms = 1000 * (time.perf_counter() - began)
    idle_ms = Counter[str]()
    for loop in cpu.take_times():
        loop_ms = sum(loop.task_us) / 1000
        outside_ms -= loop_ms
        idle_ms[loop.name] += slowest_thread_us(loop) / 1000 - loop_ms / threads
    idle_ms["outside the loops"] = outside_ms * (1 - 1 / threads)
    return Simulated(work_ms, work_ms / threads + idle_ms.total(), idle_ms)


def main(
    model: list[str] = ("8b", "qwen3.5-27b"),
    drafter: str = "0.5b",
    context: list[int] = (500, 16000),
    threads: list[int] = (8, 12, 16, 24, 32),
    steps: int = 3,
    instruction_set: str | None = None,
) -> None:
    """Of the `steps` for each cell, the one with the shortest path is the least disturbed."""
    cpu, instruction_set = open_cpu(1, instruction_set)
    print(f"Simulated, from {instruction_set}: threads that are busy, and the longest path in ms")
    print(f"| Model | Context | Drafts | {' | '.join(map(str, threads))} | Most idle, ms |")
    for name in model:
        most = 4 * (steps * len(threads) + 40)
        pool = pool_of(name, drafter, max(context) + most, cpu)
        for length in context:
            for drafts in (0, 3):
                chain = {"chain": ["drafter", "target"], "lengths": [drafts]} if drafts else "off"
                request = build_request(pool, [2] * length, speculation=chain, **SAMPLING)
                bench = tiny.Bench(pool, probe=False)
                bench.add(replace(request, max_tokens=most))
                while not any(rows == drafts + 1 for rows in bench.rows("target")[-1:]):
                    bench.scheduler.run_round()
                cells = []
                for count in threads:
                    runs = [simulate_step(bench, cpu, count) for _ in range(steps)]
                    best = min(runs, key=lambda run: run.path_ms)
                    cells.append(f"{best.work_ms / count / best.path_ms:.0%}, {best.path_ms:.1f}")
                idle = ", ".join(f"{kind} {ms:.1f}" for kind, ms in best.idle_ms.most_common(4))
                print(
                    f"| {name} | {length} | {drafts} | {' | '.join(cells)} | {idle} |", flush=True
                )


if __name__ == "__main__":
    typer.run(main)

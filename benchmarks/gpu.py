"""Holds the GPU path to its goals, and ends with an error if it misses any.

A model is a hub id, a folder, or one of those in `shapes.py`. Random weights agree on nothing, so
the chain is timed with its acceptance simulated: every pass really runs, and then one logit of each
row is raised so that it wins.

Without a GPU it is a rehearsal, in Triton's interpreter, and the goals of speed are not judged.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from tests.gpu.device import GPU, interpreted

# isort: split
from benchmarks.shapes import source
from benchmarks.torch_backend import race
from specrouter.backends.batch import upload
from specrouter.backends.opening import open_pool
from specrouter.engine.assembly import assemble
from specrouter.engine.options import Options
from specrouter.engine.request import Output
from specrouter.intake.checks import build_request
from specrouter.kv.cache import KvCache
from specrouter.models.executor import PAGE_SIZE, Span
from specrouter.models.pool import Model, Pool
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.profiling.calibration import measure_latencies, subject_of
from specrouter.routing.profile import Profile
from tests import tiny

ACCEPTANCE = 0.8
LENGTHS = (2, 4, 6)  # The chain is timed at each, and the best counts.
_DTYPE = "auto" if GPU else "float16"  # The interpreter has no bfloat16 arithmetic.
_READ_BYTES = 2 << 30 if GPU else 1 << 20  # Far more than any GPU's cache holds.


class Sizes(NamedTuple):
    prompt: int = 128
    tokens: int = 256
    requests: int = 32
    repeats: int = 3


class Goals:
    def __init__(self) -> None:
        self.missed: list[str] = []

    def hold(self, name: str, found: object, goal: str, met: bool) -> None:
        print(f"{name}: {found} (goal: {goal}) {'met' if met else 'MISSED'}", flush=True)
        self.missed += [name] * (not met)

    def on_a_gpu(self, name: str, found: object, goal: str, met: bool) -> None:
        if GPU:
            self.hold(name, found, goal, met)
        else:
            print(f"{name}: {found} (goal: {goal}) not judged without a GPU", flush=True)

    def at_most(self, name: str, ratio: float, goal: float) -> None:
        self.on_a_gpu(name, f"{ratio:.2f}×", f"at most {goal}×", ratio <= goal)

    def at_least(self, name: str, ratio: float, goal: float) -> None:
        self.on_a_gpu(name, f"{ratio:.2f}×", f"at least {goal}×", ratio >= goal)


class Engine:
    """The real scheduler, on this thread."""

    def __init__(self, pool: Pool, sizes: Sizes) -> None:
        self.pool, self.sizes = pool, sizes
        options = Options(prefix_cache=False, max_running=sizes.requests)
        cache = KvCache.of(pool)
        self._scheduler = assemble(pool, cache, Profile(measure_latencies(pool)), options)

    def run(self, seeds: Sequence[int], speculation: Any = "off") -> tuple[float, list[Output]]:
        """Seconds for each token, from when every prompt is done. Even seeds are greedy."""
        heard: list[list[Any]] = [[] for _ in seeds]
        for seed, received in zip(seeds, heard, strict=True):
            prompt = np.random.default_rng(seed).integers(
                2, tiny.VOCABULARY, size=self.sizes.prompt
            )
            settings: dict[str, Any] = {"max_tokens": self.sizes.tokens, "ignore_eos": True}
            settings |= {"seed": seed, "temperature": seed % 2, "top_k": 50, "top_p": 0.9}
            request = build_request(self.pool, prompt.tolist(), speculation=speculation, **settings)
            self._scheduler.add(request, received.append)
        while not all(heard):
            self._scheduler.run_round()
        before, began = list(map(len, heard)), time.perf_counter()
        while self._scheduler.queue:
            self._scheduler.run_round()
        seconds = time.perf_counter() - began
        for error in (
            piece for received in heard for piece in received if isinstance(piece, Exception)
        ):
            raise error
        timed = (
            piece
            for received, first in zip(heard, before, strict=True)
            for piece in received[first:]
        )
        return seconds / sum(len(p.token_ids) for p in timed), list(map(Output.join, heard))

    def token_ms(self, requests: int, speculation: Any = "off") -> float:
        runs = [self.run(range(requests), speculation)[0] for _ in range(1 + self.sizes.repeats)]
        return 1000 * median(runs[1:])


def bytes_per_ms(device: str) -> float:
    """The rate at which torch's sum reads the device's memory. Eight go to each wait."""
    memory = torch.ones(_READ_BYTES // 4, device=device)
    arm = {"read": lambda: float([memory.sum() for _ in range(8)][-1])}
    return 8 * _READ_BYTES / (1000 * min(race(arm, 5)["read"]))


def pass_ms(model: Model, rows: Sequence[int], sizes: Sizes) -> list[float]:
    """After the prompt. The numbers of rows take turns."""
    tokens = [2 + place % 200 for place in range(sizes.prompt + max(rows))]
    pages = list(range(len(tokens) // PAGE_SIZE + 1))
    model.forward([tiny.span(tokens, 0, sizes.prompt, pages, 0)])

    def one(span: Span) -> None:
        float(model.forward([span])[-1, 0])

    spans = [tiny.span(tokens, sizes.prompt, sizes.prompt + count, pages) for count in rows]
    times = race({str(i): partial(one, span) for i, span in enumerate(spans)}, 10 * sizes.repeats)
    return [1000 * median(each) for each in times.values()]


@contextmanager
def simulated(pool: Pool, drafter: str) -> Iterator[None]:
    """The target always chooses token 2. At each position, the drafter does so by chance."""
    wrong = np.random.default_rng(0).random(pool.context) >= ACCEPTANCE

    def forced(forward: Any, errs: bool, spans: Sequence[Span]) -> Any:
        logits = forward(spans)
        places = [p for span in spans for p in span.positions[len(span.tokens) - span.wanted :]]
        chosen = upload(torch.from_numpy(2 + errs * wrong[places].astype(np.int64)), logits.device)
        with torch.inference_mode():
            return logits.scatter_(1, chosen[:, None], 1e3)

    target, below = pool.models[pool.target], pool.models[drafter]
    with (
        patch.object(target, "forward", partial(forced, target.forward, False)),
        patch.object(below, "forward", partial(forced, below.forward, True)),
    ):
        yield


def measure_target(goals: Goals, engine: Engine, rate: float) -> None:
    name, sizes = engine.pool.target, engine.sizes
    model = engine.pool.models[name]
    promise, graphs = engine.pool.promise, bool(getattr(model.executor, "graphs", None))
    goals.hold(f"{name}, promise", promise, "bitwise", promise == "bitwise")
    goals.on_a_gpu(f"{name}, in graphs", graphs, "True", graphs)
    alone, read = engine.token_ms(1), model.placement.read_bytes / rate
    one, eight, many = pass_ms(model, (1, 8, sizes.prompt), sizes)
    print(f"{name}: {alone:.2f} ms a token, and {read:.2f} to read the weights")
    print(f"{name}: {one:.2f} ms for 1 row, {eight:.2f} for 8 and {many:.2f} for {sizes.prompt}")
    goals.at_most(f"{name}, plain decoding ÷ reading the weights", alone / read, 1.3)
    goals.at_most(f"{name}, 8 rows ÷ 1", eight / one, 1.1)
    together = engine.token_ms(sizes.requests)
    goals.at_least(f"{name}, throughput of {sizes.requests} requests ÷ 1", alone / together, 20)


def measure_copies(goals: Goals, engine: Engine) -> None:
    *copies, (name, target) = engine.pool.models.items()
    [whole] = pass_ms(target, [1], engine.sizes)
    for copy, model in copies:
        if model.placement.spec.from_target:
            [ms] = pass_ms(model, [1], engine.sizes)
            goals.on_a_gpu(
                f"{copy}, a pass ÷ {name}'s", f"{ms / whole:.2f}×", "under 1×", ms < whole
            )


def measure_chain(goals: Goals, engine: Engine, drafter: str) -> None:
    chain = [drafter, engine.pool.target]
    with simulated(engine.pool, drafter):
        off = engine.token_ms(1)
        ms, length = min((engine.token_ms(1, {"chain": chain, "lengths": [n]}), n) for n in LENGTHS)
    name = f"{' → '.join(chain)} at length {length}, acceptance SIMULATED at {ACCEPTANCE}, ÷ off"
    goals.at_least(name, off / ms, 1.8)


def compare_tokens(goals: Goals, engine: Engine) -> None:
    """With the models' own logits: a copy of the target does agree with it."""
    *drafters, target = engine.pool.models
    alone = [engine.run([seed])[1][0].token_ids for seed in range(2)]
    chains = [[drafter, target] for drafter in drafters] + [[*drafters, target]] * (
        len(drafters) > 1
    )
    for chain in ([target], *chains):
        batches = ([0], [1], range(engine.sizes.requests))
        outputs = [o for seeds in batches for o in engine.run(seeds, {"chain": chain})[1][:2]]
        same = [output.token_ids for output in outputs] == 2 * alone
        goals.hold(f"{' → '.join(chain)}, tokens alone and in a batch", same, "True", same)


def measure(goals: Goals, target: ModelSpec, drafters: list[ModelSpec], sizes: Sizes) -> None:
    context = 2 * (sizes.prompt + sizes.tokens)
    pool = open_pool(
        PoolSpec("gpu", target, tuple(drafters)), backend="triton", max_model_len=context
    )
    print(subject_of(pool).machine)
    for name in (spec.name for spec in drafters):
        goals.hold(f"{name}, loaded", name in pool.models, "True", name in pool.models)
    engine = Engine(pool, sizes)
    measure_target(goals, engine, bytes_per_ms(pool.models[target.name].executor.device))
    measure_copies(goals, engine)
    for drafter in (spec.name for spec in drafters if not spec.from_target):
        measure_chain(goals, engine, drafter)
    compare_tokens(goals, engine)


def main(target: str, draft: str, sizes: Sizes) -> None:
    if not GPU and target == "random:8b":
        raise SystemExit("There is no GPU here. `make test-gpu TINY=1` rehearses without one.")
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (
            ModelSpec(model.rpartition("/")[2], source(model, Path(scratch)), dtype=_DTYPE)
            for model in (draft, target)
        )

        def copy(of: ModelSpec, bits: str) -> ModelSpec:
            return ModelSpec(f"{of.name}-{bits}", of.model, bits, dtype=_DTYPE, from_target=True)

        measure(goals, small, [copy(small, "int4"), copy(small, "int8")], sizes)
        gc.collect()
        torch.cuda.empty_cache()
        measure(goals, large, [replace(small, quantization="auto"), copy(large, "int4")], sizes)
    if goals.missed:
        raise SystemExit(f"Missed: {'; '.join(goals.missed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)  # typer would need pydantic.
    parser.add_argument("--target", default="random:8b")
    parser.add_argument("--draft", default="random:1b")
    for name, default in Sizes()._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = vars(parser.parse_args())
    with interpreted():
        main(given.pop("target"), given.pop("draft"), Sizes(**given))

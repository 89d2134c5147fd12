"""The torch back end against transformers' `generate`, and its graphs against its eager passes.

A model is a hub id, a folder, or one of those in `shapes.py`.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.shapes import DEVICE, source
from benchmarks.workload import ratio
from specrouter.engine.assembly import assemble
from specrouter.engine.options import Options
from specrouter.intake.checks import build_request
from specrouter.kv.cache import KvCache
from specrouter.models.pool import Pool
from specrouter.profiling.calibration import measure_latencies, subject_of
from specrouter.routing.profile import Profile
from tests import tiny


def race(arms: dict[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Each arm's seconds. Every arm must wait for its own result."""
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(repeats + 1):
        for name, arm in arms.items():
            began = time.perf_counter()
            arm()
            seconds[name].append(time.perf_counter() - began)
    return {name: times[1:] for name, times in seconds.items()}


def against_generate(pool: Pool, tokens: int, repeats: int) -> None:
    executor: Any = pool.models[pool.target].executor
    profile, options = Profile(measure_latencies(pool)), Options(prefix_cache=False)
    scheduler = assemble(pool, KvCache.of(pool), profile, options)
    prompts = [list(range(100 + i, 132 + i)) for i in range(8)]
    settings: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}

    def ours(count: int) -> None:
        for prompt in prompts[:count]:
            scheduler.add(build_request(pool, prompt, speculation="off", **settings), check)
        while scheduler.queue:
            scheduler.run_round()

    def check(output: object) -> None:
        if isinstance(output, Exception):
            raise output

    def theirs(count: int) -> None:
        paged = executor.model.config._attn_implementation
        executor.model.set_attn_implementation("sdpa")  # The same weights, as stock runs them.
        for prompt in torch.tensor(prompts[:count], device=DEVICE)[:, None]:
            executor.model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=tokens,
                min_new_tokens=tokens,
                do_sample=False,
                pad_token_id=0,
            ).tolist()
        executor.model.set_attn_implementation(paged)

    for count in (1, 8):
        times = race({"ours": partial(ours, count), "theirs": partial(theirs, count)}, repeats)
        speeds = " and ".join(f"{count * tokens / median(t):.1f}" for t in times.values())
        lead = ratio(times["theirs"], times["ours"])
        print(f"{count} requests: {speeds} tokens/s; ours ÷ generate {lead}")


def against_eager(name: str, executor: Any) -> None:
    graphs, pages = executor.graphs, list(range(20))
    executor.forward([tiny.span(list(range(256)), 0, 256, pages, 0)])

    def step(rows: int, graphs: object) -> None:
        executor.graphs = graphs
        executor.forward([tiny.span(list(range(300)), 256, 256 + rows, pages)]).argmax(-1).tolist()

    for rows in (1, 8):
        times = race(
            {"eager": partial(step, rows, None), "graphs": partial(step, rows, graphs)}, 30
        )
        ms = " and ".join(f"{1000 * median(t):.2f}" for t in times.values())
        print(
            f"{name}, {rows} rows: {ms} ms; eager ÷ graphs {ratio(times['eager'], times['graphs'])}"
        )


def main(target: str, draft: str, tokens: int, repeats: int) -> None:
    if DEVICE == "cpu" and target in ("random:1b", "random:8b"):
        raise SystemExit("There is no GPU here. Try --target random:tiny, or a small real model.")
    with tempfile.TemporaryDirectory() as scratch:
        served, *drafts = (source(model, Path(scratch)) for model in filter(None, (target, draft)))
        pool = tiny.pool_of(served, *drafts, backend="torch")
        print(subject_of(pool).machine)
        against_generate(pool, tokens, repeats)
        for name, model in pool.models.items():
            if getattr(model.executor, "graphs", None):
                against_eager(name, model.executor)
            else:
                print(f"{name} has no graphs.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)  # typer would need pydantic.
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--draft", default="")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    main(**vars(parser.parse_args()))

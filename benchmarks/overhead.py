"""The engine's time outside the passes, with 3,000 and with 30,000 tokens of context.

The models are tiny, and their profile is set so that drafting pays. The two lengths take turns,
round by round, each in an engine of its own. Under `auto` their plans may differ, as the last two
columns show.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import typer

from specrouter.engine.control import EngineControl
from specrouter.intake.checks import build_request
from specrouter.models.executor import PAGE_SIZE
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.settings import Settings
from tests import tiny

LENGTHS = 3000, 30_000
VOCABULARY = 32_000
WARM_UP = 30  # Rounds, in which the drafter catches up.
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "seed": 0}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1}
PINNED = {"chain": ["near", "big"], "lengths": [3]}
CASES: dict[str, dict[str, Any]] = {
    "`auto`": SAMPLED,
    "`auto`, with penalties": SAMPLED | PENALTIES,
    "Drafts of 3, with penalties": SAMPLED | PENALTIES | {"speculation": PINNED},
    "`off`, with penalties": SAMPLED | PENALTIES | {"speculation": "off"},
}


class Engine:
    """It has its prompt in the prefix cache, and keeps the time that its passes take."""

    def __init__(self, folder: Path, length: int) -> None:
        self.pool = tiny.pool_of(folder / "big", folder / "near", threads=1, kv_memory=256 << 20)
        # One case's probes and answers would run on into the next.
        self.bench = tiny.Bench(self.pool, (length + 2400) // PAGE_SIZE, archive=False, probe=False)
        Monitor(EngineControl(self.bench.scheduler), Settings(), print)
        # As in real text, a token's frequency is the inverse of its rank.
        chances = 1 / np.arange(1, VOCABULARY + 1)
        rng = np.random.default_rng(0)
        self.prompt = rng.choice(VOCABULARY, length, p=chances / chances.sum()).tolist()
        self.bench.run(self.request(self.prompt, max_tokens=1))
        self._in_passes = 0.0
        for model in self.pool.models.values():
            model.executor.forward = self._timed(model.executor.forward)

    def request(self, prompt: list[int], max_tokens: int = 2000, **settings: Any) -> Any:
        return build_request(self.pool, prompt, max_tokens=max_tokens, ignore_eos=True, **settings)

    def ms_outside_the_passes(self) -> float:
        """Of one more round."""
        self._in_passes, began = 0.0, time.perf_counter()
        self.bench.scheduler.run_round()
        return 1000 * (time.perf_counter() - began - self._in_passes)

    def _timed(self, forward: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed(spans: Any) -> Any:
            began, logits = time.perf_counter(), forward(spans)
            self._in_passes += time.perf_counter() - began
            return logits

        return timed


def compare(name: str, engines: list[Engine], rounds: int) -> None:
    """Then ends their requests."""
    for _ in range(WARM_UP):
        for engine in engines:
            engine.bench.scheduler.run_round()
            engine.bench.passes.clear()
    times = [[engine.ms_outside_the_passes() for engine in engines] for _ in range(rounds)]
    short, long = map(fmean, zip(*times, strict=True))
    passes = "; ".join(f"{len(engine.bench.passes) / rounds:.1f}" for engine in engines)
    rows = "; ".join(f"{sum(n for _, n in e.bench.passes) / rounds:.1f}" for e in engines)
    print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.2f} | {passes} | {rows} |")
    for engine in engines:
        assert engine.bench.scheduler.queue.running, "an answer ended early; ask for fewer rounds"
        engine.bench.scheduler.cancel(set(engine.bench.heard))


def main(rounds: int = 200) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        big = tiny.model(vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=2**15)
        big.lm_head.weight.data *= 4  # As sure of its tokens as a real model.
        tiny.save(big, folder / "big")
        tiny.save(tiny.blurred(big, 0.03, 1), folder / "near")
        engines = [Engine(folder, length) for length in LENGTHS]
    print("| Ms a round | At 3,000 | At 30,000 | Ratio | Passes a round | Their rows |")
    for case, settings in CASES.items():
        for engine in engines:
            engine.bench.add(engine.request(engine.prompt, **settings))
        compare(case, engines, rounds)
    for engine in engines:
        # The stream holds so many pages that no choice fits beside it.
        engine.bench.add(engine.request(engine.prompt[-2600:], speculation="off", **SAMPLED))
        engine.bench.scheduler.run_round()
        choice = engine.request(engine.prompt)
        engine.bench.add(*(replace(choice, choice=n, family="f") for n in range(200)))
    compare("A stream beside 200 waiting choices of the prompt", engines, rounds)


if __name__ == "__main__":
    typer.run(main)

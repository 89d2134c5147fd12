"""Where the time of `auto` goes after the first token, with metrics on."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import typer

from benchmarks.workload import by_kind
from specrouter.engine.assembly import assemble
from specrouter.engine.control import EngineControl
from specrouter.engine.options import Options
from specrouter.intake.checks import build_request
from specrouter.kv.cache import KvCache
from specrouter.library import load_pool
from specrouter.models.pool_file import choose_pool
from specrouter.monitoring.monitor import Monitor
from specrouter.monitoring.settings import Settings
from specrouter.profiling.calibration import starting_profile


def main(
    prompts: Path,
    model: str = "smollm2",
    draft: list[str] | None = None,
    instruction_set: str | None = None,
    each: int = 1,
    max_tokens: int = 128,
) -> None:
    options, seconds = Options(instruction_set=instruction_set), Counter[str]()
    pool = load_pool(choose_pool(model, None, draft or ()), options)
    cache = KvCache.of(pool)
    scheduler = assemble(
        pool,
        cache,
        starting_profile(
            pool, options.stored("profiles", pool.spec.name), options.profile, options.memo
        ),
        options,
    )

    def watch(owner: object, method: str, part: str) -> None:
        inner = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            began, result = time.perf_counter(), inner(*arguments)
            catching_up = method == "forward" and not any(span.wanted for span in arguments[0])
            seconds[part + ", catching up" * catching_up] += time.perf_counter() - began
            return result

        setattr(owner, method, timed)

    for name, each_model in pool.models.items():
        watch(each_model.executor, "forward", name)
    watch(scheduler.assigner, "assign", "Planning and scheduling")
    watch(scheduler.meter, "timed", "Profiling")
    watch(Monitor(EngineControl(scheduler), Settings(), print), "stepped", "Metrics and zones")

    parts, whole, steps, tokens, outputs = Counter[str](), 0.0, 0, 0, list[Any]()
    for sample in by_kind(prompts, each, 0):
        request = build_request(pool, sample.messages, max_tokens=max_tokens, temperature=0)
        scheduler.add(request, outputs.append)
        while not outputs:
            scheduler.run_round()
        seconds.clear()
        began = time.perf_counter()
        while scheduler.queue:
            scheduler.run_round()
        whole += time.perf_counter() - began
        steps += len(outputs) - 1
        tokens += sum(len(output.token_ids) for output in outputs[1:])
        parts += seconds
        outputs.clear()
    print(f"{tokens / steps:.2f} tokens a step, {tokens / whole:.1f} a second")
    parts["Sampling, text and the rest"] = whole - parts.total()
    for part, spent in parts.most_common():
        print(f"| {part} | {1000 * spent / steps:.1f} | {spent / whole:.1%} |")


if __name__ == "__main__":
    typer.run(main)

"""`auto` against pinned chains and other length policies, one request at a time."""

import time
from pathlib import Path
from typing import Any

import typer

from benchmarks.race import Entrant, Race
from benchmarks.workload import by_kind, ratio
from specrouter.engine.options import Options
from specrouter.intake.checks import build_request
from specrouter.library import load_pool
from specrouter.models.pool import Pool
from specrouter.models.pool_file import choose_pool
from specrouter.routing.cost import Costs, Load
from specrouter.routing.planner import Planner
from specrouter.speculation.drafters.roster import STANDING

PINNED = [
    (("135m",), (3,)),
    (("135m",), (5,)),
    (("135m",), (7,)),
    (("360m",), (3,)),
    (("1.7b-int4",), (3,)),
    (("ngram",), (7,)),
    (("ngram", "135m"), (4, 7)),
    (("135m", "360m"), (2, 5)),
    (("135m", "1.7b-int4"), (3, 7)),
    (("135m", "360m", "1.7b-int4"), (2, 4, 7)),
]


class Stopwatch:
    """The time spent inside the executors."""

    def __init__(self, pool: Pool) -> None:
        self.seconds = 0.0
        for model in pool.models.values():
            model.executor.forward = self._timed(model.executor.forward)  # type: ignore[method-assign]

    def _timed(self, forward: Any) -> Any:
        def timed(spans: Any) -> Any:
            began = time.perf_counter()
            logits = forward(spans)
            self.seconds += time.perf_counter() - began
            return logits

        return timed

    def attach(self, arm: Entrant) -> list[float]:
        """A list that will hold, for each of the arm's rounds, its time inside the executors."""
        inside: list[float] = []
        run_round = arm.run_round

        def watched() -> None:
            before = self.seconds
            run_round()
            inside.append(self.seconds - before)

        arm.run_round = watched  # type: ignore[method-assign]
        return inside


def main(
    prompts: Path, each: int = 3, max_tokens: int = 96, seed: int = 0, quick: bool = False
) -> None:
    pool = load_pool(choose_pool("smollm2", None, ()), Options(kv_memory=8 << 30))
    race, samples = Race(pool), by_kind(prompts, each, seed)
    top = [
        (plan.chain[:-1], plan.lengths)
        for plan in Planner(race.profile, lookups=STANDING).rank(0, Load())[:5]
    ]
    pinned = {
        f"{' → '.join(drafters)} {list(lengths)}": race.arm(
            {"chain": [*drafters, pool.target], "lengths": lengths}
        )
        for drafters, lengths in (PINNED[1:2] if quick else [*top, *PINNED])
    }
    auto = race.arm()
    arms = {"auto": auto, "auto, no branches": race.arm(branches=False), **pinned}
    arms["135m, confidence lengths"] = race.arm({"chain": ["135m", pool.target]})
    arms["off"] = race.arm("off")
    if not quick:
        arms["auto, DSDE lengths"] = race.arm(length_policy="dsde")
        arms["auto, fixed lengths"] = race.arm(length_policy="fixed")
    inside = Stopwatch(pool).attach(auto)

    predicted: dict[str, float] = dict.fromkeys(pinned, 0.0)
    for sample in samples:
        request = build_request(pool, sample.messages, max_tokens=max_tokens, temperature=0)
        forecasts = {name: _forecast(arm, len(request.prompt)) for name, arm in pinned.items()}
        race.run(list(arms.values()), [request])
        for name, (per_token, catch_up) in forecasts.items():
            predicted[name] += per_token * auto.tokens[-1] + catch_up
        times = " ".join(f"{arm.seconds[-1]:.1f}" for arm in arms.values())
        print(f"{sample.category}, {auto.tokens[-1]} tokens: {times}", flush=True)

    print(f"\n{pool.machine}; {sum(auto.tokens)} tokens an arm\n")
    print("| Arm | ms a token | auto's speed ÷ its | Tokens a step | Predicted ÷ observed |")
    for name, arm in arms.items():
        steps = sum(arm.tokens) / arm.metrics.chains.total()
        error = f"{predicted[name] / 1000 / sum(arm.seconds):.2f}" if name in pinned else ""
        lead = ratio(arm.seconds, auto.seconds)
        print(f"| {name} | {arm.ms_per_token:.1f} | {lead} | {steps:.2f} | {error} |")
    print("\n| Kind | Best pinned | auto's speed ÷ its |")
    for kind in dict.fromkeys(sample.category for sample in samples):
        places = [i for i, sample in enumerate(samples) if sample.category == kind]
        seconds = {name: [arm.seconds[i] for i in places] for name, arm in arms.items()}
        best = min(pinned, key=lambda name: sum(seconds[name]))
        print(f"| {kind} | {best} | {ratio(seconds[best], seconds['auto'])} |")
    total = sum(auto.seconds)
    print(f"\nauto outside the executors, sampling included: {1 - sum(inside) / total:.1%}")
    print(f"auto probing: {auto.scheduler.prober.spent_ms / 1000 / total:.1%}")
    print("auto's steps:", auto.metrics.report()["chains"])


def _forecast(arm: Entrant, context: int) -> tuple[float, float]:
    """Before a request runs: its predicted milliseconds a token, and for its drafters' catch-up."""
    planner, chain = arm.scheduler.assigner.planner, tuple(arm.speculation["chain"])
    plan = planner.predict(
        chain, arm.speculation["lengths"], Costs(planner.profile, 0, Load(1, context))
    )
    behind = [model for model in chain[:-1] if model in arm.scheduler.cache.pools]
    return plan.ms_per_token, sum(planner.catch_up_ms(model, context, context) for model in behind)


if __name__ == "__main__":
    typer.run(main)

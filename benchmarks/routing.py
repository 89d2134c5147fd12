"""`auto` against pinned chains and other length policies, one request at a time."""

import math
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.accounts import PARTS, Account
from benchmarks.oracle import least_ms, right_runs
from benchmarks.race import Entrant, Race
from benchmarks.workload import by_kind, ratio
from specrouter.engine.options import Options
from specrouter.engine.reports import chain_report
from specrouter.engine.request import Request
from specrouter.intake.checks import build_request
from specrouter.library import load_pool
from specrouter.models.pool_file import choose_pool
from specrouter.routing.agreement import band
from specrouter.routing.cost import Costs, Load, catch_up_ms
from specrouter.routing.planner import Planner
from specrouter.speculation.drafters.roster import STANDING

PIN = "More arms, as for `specrouter bench`: 135m:3,1.7b-int4:7, or with no lengths."


def main(
    prompts: Path,
    pool_name: Annotated[str, typer.Option("--pool")] = "smollm2",
    draft: list[str] | None = None,
    instruction_set: str | None = None,
    best: Annotated[int, typer.Option(help="Of the planner's chains, pinned with lengths.")] = 5,
    pin: Annotated[list[str] | None, typer.Option(help=PIN)] = None,
    parts: Annotated[bool, typer.Option(help="Also `auto` without each of its parts.")] = True,
    each: int = 3,
    max_tokens: int = 96,
    temperature: float = 0,
    seed: int = 0,
) -> None:
    options = Options(kv_memory=8 << 30, instruction_set=instruction_set)
    pool = load_pool(choose_pool(pool_name, None, draft or ()), options)
    race, samples = Race(pool), by_kind(prompts, each, seed)
    ranked = Planner(race.profile, lookups=STANDING, heads=pool.heads).rank(
        band(temperature), Load()
    )
    chosen = [list(zip(plan.chain, plan.lengths, strict=False)) for plan in ranked[:best]]
    chosen += [[level.partition(":")[::2] for level in arm.split(",")] for arm in pin or ()]
    auto = race.arm()
    arms = {"auto": auto, "off": race.arm("off")}
    for drafters, lengths in (zip(*levels, strict=True) for levels in chosen if levels):
        given = [int(length) for length in lengths if length] or None
        name = f"{' → '.join(drafters)} {given or 'with the planner’s lengths'}"
        arms[name] = race.arm({"chain": [*drafters, pool.target], "lengths": given})
    pinned = {name: arm for name, arm in arms.items() if name.endswith("]")}
    if parts:
        arms["auto, no branches"] = race.arm(branches=False)
        arms["auto, DSDE lengths"] = race.arm(length_policy="dsde")
        arms["auto, fixed lengths"] = race.arm(length_policy="fixed")
    accounts, oracle_ms = {name: Account(arm) for name, arm in arms.items()}, 0.0

    predicted: dict[str, float] = dict.fromkeys(pinned, 0.0)
    for index, sample in enumerate(samples):
        request = build_request(
            pool, sample.messages, max_tokens=max_tokens, temperature=temperature, seed=index
        )
        forecasts = {name: _forecast(arm, request) for name, arm in pinned.items()}
        race.run(list(arms.values()), [request])
        oracle_ms += _oracle_ms(auto, request)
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
    print("\n| ms a token |", " | ".join(PARTS), "|")
    for name, account in accounts.items():
        print(f"| {name} |", " | ".join(f"{ms:.2f}" for ms in account.ms_per_token()), "|")
    speculating = [arm.seconds for name, arm in arms.items() if not name.startswith("auto")]
    by_prompt = 1000 * sum(map(min, zip(*speculating, strict=True))) / sum(auto.tokens)
    print(f"\nIn hindsight, ms a token: {by_prompt:.1f} with the best pin for each prompt,")
    print(f"and {oracle_ms / sum(auto.tokens):.1f} with the best plan for each step")
    active = chain_report(auto.scheduler)["active"]
    error = active["predicted_ms_per_token"] / (active["observed_ms_per_token"] or math.nan)
    print(f"auto's active chain, predicted ÷ observed: {error:.2f}")
    print("auto's steps:", auto.metrics.report()["chains"])


def _oracle_ms(arm: Entrant, request: Request) -> float:
    """For the answer that the arm has just given, at the latencies that it has learnt."""
    scheduler, answer = arm.scheduler, arm.answers[0]
    context = len(request.prompt) + len(answer) / 2
    return least_ms(
        right_runs(scheduler.pool, scheduler.cache, request, answer),
        scheduler.pool.target,
        lambda model, rows: float(scheduler.profile.pass_ms(model, rows, context, rows * context)),
    )


def _forecast(arm: Entrant, request: Request) -> tuple[float, float]:
    """Before a request runs: its predicted milliseconds a token, and for its drafters' catch-up."""
    planner, chain = arm.scheduler.assigner.planner, tuple(arm.speculation["chain"])
    context = len(request.prompt)
    costs = Costs(planner.profile, band(request.sampling.temperature), Load(1, context))
    plan = planner.predict(chain, tuple(arm.speculation["lengths"]), costs)
    behind = [model for model in chain[:-1] if model in arm.scheduler.cache.pools]
    return plan.ms_per_token, sum(
        catch_up_ms(planner.profile, model, context, context) for model in behind
    )


if __name__ == "__main__":
    typer.run(main)

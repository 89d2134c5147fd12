"""Acceptance and speed of the heads that `fit_heads` wrote, on the prompts that it kept back."""

import random
from bisect import bisect
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import typer

from benchmarks.fit_heads import split
from benchmarks.race import Entrant, Race
from benchmarks.workload import ratio
from specrouter.engine.events import Stepped
from specrouter.engine.options import Options
from specrouter.intake.checks import build_request
from specrouter.library import load_pool
from specrouter.models.pool_file import choose_pool

WARM_UP = 150  # Tokens that `auto`, which has no profile, may take to find the best chain.
# With lengths, a head's acceptance is that of its first token, from a state of the level above.
CHAINS = [
    (["medusa"], [1]),
    (["eagle3"], [1]),
    (["medusa", "int4"], [1, 8]),
    (["eagle3", "int4"], [1, 8]),
    (["medusa"], None),
    (["eagle3"], None),
    (["int4"], None),
    (["eagle3", "int4"], None),
]


def main(
    prompts: Path, folder: Path, count: int = 12, max_tokens: int = 48, temperature: float = 0
) -> None:
    pool = load_pool(choose_pool(folder / "heads.toml", None, ()), Options())
    race, samples = Race(pool), random.Random(0).sample(split(prompts)[1], count)
    arms = {"off": race.arm("off"), "auto": race.arm(archive=False)}
    for levels, lengths in CHAINS:
        name = " → ".join(levels) + f" {lengths}" * bool(lengths)
        arms[name] = race.arm({"chain": [*levels, pool.target], "lengths": lengths})
    counts = {name: Counts(arm) for name, arm in arms.items()}
    for seed, sample in enumerate(samples):
        settings = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        race.run([*arms.values()], [build_request(pool, sample.messages[:1], **settings)])

    print(f"{pool.machine}; {len(samples)} prompts, {sum(arms['off'].tokens)} tokens")
    print("| Chain | ms a token | ÷ off | Tokens a step | The lowest level's acceptance |")
    for name, arm in arms.items():
        step, gain = (
            sum(arm.tokens) / arm.metrics.chains.total(),
            ratio(arms["off"].seconds, arm.seconds),
        )
        print(f"| {name} | {arm.ms_per_token:.2f} | {gain} | {step:.2f} | {counts[name]} |")
    warm = bisect([*accumulate(arms["auto"].tokens)], WARM_UP - 1) + 1
    best = min([*arms][2:], key=lambda name: sum(arms[name].seconds[warm:]))
    lead = ratio(arms[best].seconds[warm:], arms["auto"].seconds[warm:])
    print(f"After {sum(arms['auto'].tokens[:warm])} tokens, auto's speed ÷ that of {best}: {lead}")
    print("auto's chains:", dict(arms["auto"].metrics.chains))


class Counts:
    """The verdicts on an arm's lowest level."""

    def __init__(self, arm: Entrant) -> None:
        self._agreed: list[bool] = []
        arm.scheduler.observers.append(self)

    def stepped(self, event: Stepped) -> None:
        lowest = (v for v in event.step.verdicts if v.drafter == event.step.chain[0])
        self._agreed += (agreed for verdict in lowest for _, agreed in verdict.outcomes)

    def ended(self, _: object) -> None:
        pass

    def __str__(self) -> str:
        return f"{fmean(self._agreed):.3f} of {len(self._agreed)}" if self._agreed else ""


if __name__ == "__main__":
    typer.run(main)

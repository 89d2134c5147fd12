"""Twenty requests of one job, in turn, with the archive of earlier answers and without it."""

import typer

from benchmarks.race import Race
from benchmarks.workload import ratio
from specrouter.engine.options import Options
from specrouter.intake.checks import build_request
from specrouter.library import load_pool
from specrouter.models.pool_file import choose_pool

JOBS = {
    "code": "Write a Flask route that fetches one {} by its id, and answers 404 if there is none.",
    "mail": "Write a short email that tells a customer that the {} they ordered will be late.",
}
THINGS = (
    "lamp, kettle, bicycle, sofa, printer, guitar, tent, camera, mirror, blanket, "
    "ladder, watch, desk, helmet, toaster, backpack, drill, carpet, telescope, umbrella"
)


def main(
    pool: str = "smollm2",
    job: list[str] | None = None,
    instruction_set: str | None = None,
    max_tokens: int = 96,
) -> None:
    options = Options(instruction_set=instruction_set)
    race = Race(load_pool(choose_pool(pool, None, ()), options))
    print(f"{race.pool.machine}\n| Job | Tokens | With the archive ÷ without | Tokens a step |")
    for name in job or JOBS:
        arms = kept, without = race.arm(), race.arm(archive=False)
        for thing in THINGS.split(", "):
            chat = [{"role": "user", "content": JOBS[name].format(thing)}]
            race.run(
                [*arms], [build_request(race.pool, chat, max_tokens=max_tokens, temperature=0)]
            )
        steps = " and ".join(f"{sum(a.tokens) / a.metrics.chains.total():.2f}" for a in arms)
        gain = ratio(without.seconds, kept.seconds)
        print(f"| {name} | {sum(kept.tokens)} | {gain} | {steps} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

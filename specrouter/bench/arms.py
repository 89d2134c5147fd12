"""The things that are compared, and their names on the command line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import psutil

from specrouter.bench.workload import Task
from specrouter.engine.policy import parse_speculation
from specrouter.errors import RequestError, SetupError
from specrouter.library import SpecRouter

# Told of each piece of an answer as it comes: its text, and its number of tokens.
Hear = Callable[[str, int], None]


class Arm(Protocol):
    process: psutil.Process | None  # Whose memory to watch.

    def answer(self, task: Task, hear: Hear) -> dict[str, Any]:
        """Returns any fields of `Result` that it knows: `tokens`, `accepted`, `rejections`."""


@dataclass
class OwnArm:
    router: SpecRouter
    speculation: Any

    def __post_init__(self) -> None:
        self.process: psutil.Process | None = psutil.Process()

    def answer(self, task: Task, hear: Hear) -> dict[str, Any]:
        settings = {
            "max_tokens": task.max_tokens,
            "temperature": task.temperature,
            "seed": task.index,
        }
        for output in self.router.stream(task.prompt, speculation=self.speculation, **settings):
            hear(output.text, len(output.token_ids))
        assert output.metrics
        accepted = output.metrics.report()["num_accepted_draft_tokens"]
        return {"accepted": accepted, "rejections": output.metrics.rejections}


def arms_named(names: Sequence[str], router: SpecRouter) -> dict[str, Arm]:
    from specrouter.bench.peers import TransformersArm, UrlArm

    pool, arms = router.pool, dict[str, Arm]()
    drafters = [name for name in pool.models if name != pool.target]
    for name in names:
        label, _, url = name.partition("=")
        if url or "://" in name:
            arms[label] = UrlArm(url or name)
        elif name in ("off", "auto"):
            arms[name] = OwnArm(router, name)
        elif name in ("transformers", "transformers-assisted"):
            arms[name] = TransformersArm(pool, assisted=name != "transformers")
        elif name == "fixed":
            arms |= arms_named(
                [f"{[*drafters, 'ngram'][0]}:{length}" for length in (3, 5, 7)], router
            )
        elif name == "chains":
            chains = router.engine.call(lambda door: door.planner.chains).result()
            arms |= arms_named([",".join(chain[:-1]) for chain in chains], router)
        else:
            arms[name] = OwnArm(router, _chain(name, router))
    return arms


def fixed_length(name: str) -> int | None:
    """That of an arm with one drafter, such as 135m:5."""
    drafter, _, length = name.rpartition(":")
    return int(length) if drafter and "," not in drafter and length.isdecimal() else None


def _chain(name: str, router: SpecRouter) -> dict[str, Any]:
    levels = [level.partition(":") for level in name.split(",")]
    try:
        lengths = [int(length) for _, _, length in levels if length] or None
        speculation = {
            "chain": [*(model for model, _, _ in levels), router.pool.target],
            "lengths": lengths,
        }
        parse_speculation(speculation, router.pool)
    except (RequestError, ValueError) as error:
        raise SetupError(
            f"--arm {name} is not off, auto, fixed, chains, transformers, transformers-assisted, "
            f"NAME=URL or drafters such as 135m:5: {error}"
        ) from error
    return speculation

"""What is asked of the things that are compared, and SpecRouter as one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import psutil

from specrouter.bench.workload import Task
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


def fixed_length(name: str) -> int | None:
    """That of an arm with one drafter, such as 135m:5."""
    drafter, _, length = name.rpartition(":")
    return int(length) if drafter and "," not in drafter and length.isdecimal() else None

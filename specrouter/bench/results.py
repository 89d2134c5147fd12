"""Measurements, kept in a file as they come, so that an interrupted run can go on."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.files import read_text, write_text


@dataclass
class Result:
    """One answer."""

    index: int
    kind: str
    prompt_tokens: int
    text: str = ""
    tokens: int = 0
    # For each: seconds from asking, and tokens.
    pieces: list[tuple[float, int]] = field(default_factory=list)
    accepted: int = 0
    rejections: int = 0
    error: str | None = None


@dataclass
class Turn:
    """One arm's answers to one block of requests."""

    arm: str
    traffic: str
    block: int
    seconds: float
    peak_bytes: int | None
    results: list[Result]

    @property
    def error(self) -> str | None:
        return next((result.error for result in self.results if result.error), None)


class Journal:
    """A first line that says what was asked, and then a line for each turn."""

    def __init__(self, path: Path, asked: dict[str, Any]) -> None:
        self.turns: dict[tuple[str, str, int], Turn] = {}
        self._path = path
        head = json.dumps(asked)
        # What follows the last line feed was cut short.
        first, *lines = (read_text(path).split("\n")[:-1] if path.exists() else []) or [head]
        if first != head:
            raise SetupError(f"{path} holds a run with other settings; choose another --out")
        for number, line in enumerate(lines, 2):
            try:
                fields = json.loads(line)
                self._keep(Turn(**fields | {"results": [Result(**r) for r in fields["results"]]}))
            except (KeyError, TypeError, ValueError) as error:
                raise SetupError(f"{path}, line {number}: not a result; remove the line") from error
        write_text(path, "\n".join([head, *lines, ""]))

    def has(self, arm: str, traffic: str, block: int) -> bool:
        """A turn that failed is tried again."""
        turn = self.turns.get((arm, traffic, block))
        return turn is not None and not turn.error

    def add(self, turn: Turn) -> None:
        self._keep(turn)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(turn)) + "\n")

    def _keep(self, turn: Turn) -> None:
        self.turns[turn.arm, turn.traffic, turn.block] = turn

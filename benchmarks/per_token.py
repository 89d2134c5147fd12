"""The Python work for one token, early and late in a long answer."""

import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import typer

from specrouter.backends.opening import open_pool
from specrouter.engine.text import TextStream
from specrouter.intake.checks import build_request
from specrouter.models.pool_file import choose_pool
from specrouter.speculation.drafters.lookup import Lookup


def main(text: Path, pool: str = "smollm2-small") -> None:
    """The answer is the text, repeated if it is short."""
    opened = open_pool(choose_pool(pool, None, ()))
    tokens = list(islice(cycle(opened.tokenizer.encode(text.read_text("utf-8"))), 8200))
    request = build_request(opened, "a", stop=[f"the end {i}" for i in range(8)])

    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(9):
        stream, lookup, so_far = TextStream(opened.tokenizer, request), Lookup(), []
        for length, token in enumerate(tokens, 1):
            so_far.append(token)
            began = time.perf_counter()
            stream.push(token)
            pushed = time.perf_counter()
            lookup.propose(so_far, length, 8)
            ended = time.perf_counter()
            for place in (800, 8000):
                if abs(length - place) < 200:
                    times.setdefault(("Text and stops", place), []).append(pushed - began)
                    times.setdefault(("Lookup", place), []).append(ended - pushed)
    for (name, place), seconds in sorted(times.items()):
        print(f"{name} at {place} tokens: {1e6 * median(seconds):.1f} µs")


if __name__ == "__main__":
    typer.run(main)

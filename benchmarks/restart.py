"""A long prompt's first token from a new server, and after a restart with `--disk-cache`."""

import json
import os
import random
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import httpx
import typer

from tests.live import serve_process


class Start(NamedTuple):
    first_token_s: float
    cached_tokens: int
    answer: list[int]
    stop_s: float  # From SIGTERM to the exit.


class Restart(NamedTuple):
    first: Start
    second: Start
    disk_bytes: int

    @property
    def speedup(self) -> float:
        return self.first.first_token_s / self.second.first_token_s

    def __str__(self) -> str:
        first, second = self.first, self.second
        return (
            f"First token: {first.first_token_s:.2f} s, and {second.first_token_s:.3f} s after a "
            f"restart, which is 1/{self.speedup:.0f} of it. {second.cached_tokens} tokens came "
            f"from {self.disk_bytes / 1e6:.0f} MB on disk. The stop took {first.stop_s:.1f} s. "
            f"The answer is {'the same' if first.answer == second.answer else 'DIFFERENT'}."
        )


def measure_restart(serve: Sequence[str], tokens: int = 7000, max_tokens: int = 32) -> Restart:
    """`serve` has the arguments of `specrouter serve`. The state folder is made under TMPDIR."""
    prompt = random.Random(0).choices(range(100, 20_000), k=tokens)
    with tempfile.TemporaryDirectory() as state:
        arguments = [*serve, "--state-dir", state, "--disk-cache", "16GiB"]
        first = _start(arguments, prompt, max_tokens)
        files = list(Path(state, "prefixes").iterdir())
        for file in files:
            _drop_from_memory(file)
        size = sum(file.stat().st_size for file in files)
        return Restart(first, _start(arguments, prompt, max_tokens), size)


def _start(arguments: Sequence[str], prompt: list[int], max_tokens: int) -> Start:
    with serve_process(*arguments) as (_, http):
        _ask(http, prompt[:4], 2)  # Neither time includes what a server's first request imports.
        measured = _ask(http, prompt, max_tokens)
        stopping = time.perf_counter()
    return Start(*measured, time.perf_counter() - stopping)


def _ask(http: httpx.Client, prompt: list[int], max_tokens: int) -> tuple[float, int, list[int]]:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    began, times, chunks = time.perf_counter(), [], []
    with http.stream("POST", "/v1/completions", json=body, timeout=3600) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter() - began)
                chunks.append(json.loads(line.removeprefix("data: ")))
    *pieces, last = chunks
    answers = [piece["choices"][0]["token_ids"] for piece in pieces]
    first_s = next(seconds for seconds, ids in zip(times, answers, strict=False) if ids)
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    return first_s, cached, [token for ids in answers for token in ids]


def _drop_from_memory(file: Path) -> None:
    """So that the second start reads the disk, as after a reboot, and not the system's cache."""
    with file.open("rb") as opened:
        os.fsync(opened)
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(
    serve: Annotated[str, typer.Argument(help="The arguments of `specrouter serve`.")],
    tokens: int = 7000,
) -> None:
    print(measure_restart(shlex.split(serve), tokens))


if __name__ == "__main__":
    typer.run(main)

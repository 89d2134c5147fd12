"""`auto` against speculation off, through a real server and the official client."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil
import typer

from benchmarks.workload import by_kind, ratio
from tests.live import serve_process


class Run(NamedTuple):
    tokens: list[int]
    decoding_s: float  # From the first token to the last. Drafters catch up within it.
    total_s: float


def ask(client: openai.OpenAI, pool: str, messages: Any, max_tokens: int, speculation: str) -> Run:
    began, times, tokens = time.perf_counter(), [], []
    for chunk in client.chat.completions.create(
        model=pool,
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        extra_body={"speculation": speculation, "return_token_ids": True},
    ):
        times.append(time.perf_counter())
        tokens += chunk.choices[0].token_ids  # type: ignore[attr-defined]
    return Run(tokens, times[-1] - times[0], times[-1] - began)


def main(
    prompts: Path, pool: str = "smollm2", each: int = 4, max_tokens: int = 128, seed: int = 0
) -> None:
    samples, began = by_kind(prompts, each, seed), time.perf_counter()
    # With no prefix cache, neither arm gains from the other having gone first.
    with serve_process(pool, "--no-prefix-cache") as (server, http):
        client = openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none")
        client.models.list()
        held = psutil.Process(server.pid).memory_info().rss / 1e9
        print(f"Ready in {time.perf_counter() - began:.1f} s, holding {held:.2f} GB")
        runs: dict[str, list[Run]] = {"off": [], "auto": []}
        for index, sample in enumerate(samples):
            for arm in sorted(runs, reverse=(index + index // 6) % 2 == 0):
                runs[arm].append(ask(client, pool, sample.messages, max_tokens, arm))
            off, auto = runs["off"][-1], runs["auto"][-1]
            if off.tokens != auto.tokens:
                raise SystemExit(f"The outputs differ on prompt {index}.")

    print("\n| Kind | Tokens | Off, tokens/s | auto, tokens/s | auto ÷ off | End to end |")
    for kind in (*dict.fromkeys(sample.category for sample in samples), "all"):
        offs, autos = (
            [run for run, s in zip(runs[arm], samples, strict=True) if kind in (s.category, "all")]
            for arm in ("off", "auto")
        )
        tokens = sum(len(run.tokens) - 1 for run in offs)
        decoding = [[run.decoding_s for run in arm] for arm in (offs, autos)]
        total = [[run.total_s for run in arm] for arm in (offs, autos)]
        speeds = " | ".join(f"{tokens / sum(seconds):.1f}" for seconds in decoding)
        print(f"| {kind} | {tokens} | {speeds} | {ratio(*decoding)} | {ratio(*total)} |")


if __name__ == "__main__":
    typer.run(main)

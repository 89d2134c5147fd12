"""What each kind of heavy request does to a running stream, and to a short request beside it."""

import asyncio
import json
import random
import re
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
import torch
import typer
from transformers import AutoConfig

from benchmarks.soak import ask
from tests import heads, tiny
from tests.live import serve_process

SHORT = {"prompt": "The sky is", "max_tokens": 2, "temperature": 0, "speculation": "off"}
STREAM = SHORT | {"max_tokens": 2000, "ignore_eos": True, "stream": True}
WORDS = "river stone lamp winter market letter garden engine island morning".split()  # noqa: SIM905

POOL = """
[target]
name = "target"
model = "{target}"

[[drafters]]
model = "head"

[[drafters]]
model = "foreign"

[[drafters]]
name = "drafter"
model = "{drafter}"
quantization = "auto"
"""
KEY, OTHER_KEY = "a", "b"  # Only requests with a salt come under the second.


def write_pool(folder: Path, target: str, drafter: str) -> Path:
    """Its Medusa head and its drafter with another tokenizer have random weights."""
    config = AutoConfig.from_pretrained(target)
    width, vocabulary = config.hidden_size, config.vocab_size
    tensors = {f"blocks.{n}.layers.0.weight": 0.02 * torch.randn(width, width) for n in range(3)}
    tensors |= {"lm_heads.0.weight": 0.02 * torch.randn(vocabulary, width)}
    heads.write(folder / "head", {"model_type": "medusa", "vocab_size": vocabulary}, tensors)
    tiny.save(tiny.model(max_position_embeddings=2**15), folder / "foreign")
    (folder / "pool.toml").write_text(POOL.format(target=target, drafter=drafter))
    return folder / "pool.toml"


def heavy_requests() -> dict[str, list[dict[str, Any]]]:
    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    def each(**fields: Any) -> list[dict[str, Any]]:
        return [{"prompt": "Once", "max_tokens": 80, "ignore_eos": True} | fields]

    def schema(name: str) -> dict[str, Any]:
        return {"properties": {f"{name}{i}": {"type": "null"} for i in range(8000)}}

    def drafted_by(drafter: str, **fields: Any) -> list[dict[str, Any]]:
        return each(speculation={"chain": [drafter, "target"]} | fields, n=8, prompt=text(100))

    message = {"role": "user", "content": "a"}
    return {
        "Nothing": [],
        "Four prompts of 8,000 tokens": [each(prompt=text(8000))[0] for _ in range(4)],
        "`n=200`": each(n=200),
        "40 salts under another key": [each(cache_salt=str(n))[0] for n in range(40)],
        "`n=8` drafted by a head": drafted_by("head", lengths=[3]),
        "`n=8` drafted in another tokenizer": drafted_by("foreign", lengths=[3]),
        "`n=8` drafted as trees": drafted_by("drafter"),
        "`n=32` with an 8 KB `prediction`": each(n=32, prediction={"content": text(1200)}),
        "`echo`, 20 logprobs and `n=40`: 9 KB": each(
            prompt=text(1400), echo=True, logprobs=20, n=40
        ),
        "The same within the limit: 500 bytes": each(
            prompt=text(70), echo=True, logprobs=20, n=40, max_tokens=1
        ),
        "A regex that exhausts the lexer": each(guided_regex=r"(\w+ ?){1,450}", min_tokens=80),
        "A literal regex of 200 KB": each(guided_regex=text(29_000)),
        "10,000 choices": each(guided_choice=[text(4) for _ in range(10_000)]),
        "Six schemas of 8,000 properties": [each(guided_json=schema(n))[0] for n in "abcdef"],
        "700,000 unknown keys": each(**{f"{i:x}": 0 for i in range(700_000)}),
        "60,000 unknown keys": each(**{f"{i:x}": 0 for i in range(60_000)}),
        "99,000 messages": [{"messages": [message] * 99_000}],
        "4,096 messages": [{"messages": [message] * 4096}],
        "A prompt of 8 MB": each(prompt="a b " * 2_000_000),
        "A prompt of a million ids": each(prompt=[1] * 1_000_000),
    }


async def beside(port: int, texts: list[str], seconds: float) -> str:
    times: list[float] = []

    async def stream() -> None:
        async with (
            httpx.AsyncClient(trust_env=False, timeout=60, headers={"x-api-key": KEY}) as http,
            http.stream("POST", f"http://127.0.0.1:{port}/v1/completions", json=STREAM) as response,
        ):
            async for line in response.aiter_lines():
                if line.startswith("data"):
                    times.append(time.perf_counter())

    streaming = asyncio.create_task(stream())
    while len(times) < 60:
        await asyncio.sleep(0.05)
    usual, first = median(b - a for a, b in pairwise(times)), len(times) - 1
    routes = [
        "POST /v1/chat/completions" if '"messages"' in t[:12] else "POST /v1/completions"
        for t in texts
    ]
    keys = [OTHER_KEY if '"cache_salt"' in text else KEY for text in texts]
    heavy = [
        asyncio.create_task(ask(port, *request))
        for request in zip(routes, texts, keys, strict=True)
    ]
    await asyncio.sleep(0.5)
    before, began = len(times), time.perf_counter()
    status, _ = await ask(port, "POST /v1/completions", SHORT, KEY)
    assert status == 200
    short = f"{time.perf_counter() - began:.2f} s, {len(times) - before} rounds"
    await asyncio.sleep(seconds)
    longest = max(b - a for a, b in pairwise([*times[first:], time.perf_counter()]))
    statuses = {str(task.result()[0]) if task.done() else "running" for task in heavy}
    for task in (streaming, *heavy):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    return f"{', '.join(statuses)} | {short} | {1000 * usual:.0f} | {longest / usual:.1f}"


def main(
    target: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    drafter: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seconds: float = 8,
    only: str = "",
) -> None:
    """`only` is a regular expression for the names of the cases to run."""
    keys = "--api-key", KEY, "--api-key", OTHER_KEY
    with (
        tempfile.TemporaryDirectory() as folder,
        serve_process(write_pool(Path(folder), target, drafter), *keys) as (server, http),
    ):
        print("| Beside | Its status | A short request | Usual gap, ms | Longest ÷ usual | MiB |")
        for name, bodies in heavy_requests().items():
            if re.search(only, name):
                texts = [json.dumps(body, separators=(",", ":")) for body in bodies]
                figures = asyncio.run(beside(http.base_url.port, texts, seconds))
                held = psutil.Process(server.pid).memory_info().rss >> 20
                print(f"| {name} | {figures} | {held} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

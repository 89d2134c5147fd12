"""Mixed, malformed and abandoned requests against one server, then overload and oversized input."""

import asyncio
import json
import random
import resource
import time
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import Any

import httpx
import psutil
import typer

from benchmarks.server import served

QUEUE = 64
WORDS = "river stone lamp winter market letter garden engine island morning".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"stream": True},
    {"n": 2, "stop": ["."]},
    {"echo": True, "logprobs": 2},
    {"guided_json": SCHEMA, "stream": True},
    {"top_p": 0.9, "frequency_penalty": 0.5},
]
MALFORMED = [
    b"{",
    b"[]",
    b'{"prompt": ""}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "top_p": NaN}',
    b"[" * 999,
]
OVERSIZED: dict[str, Any] = {
    "body": {"prompt": "a" * (9 << 20)},
    "prompt": {"prompt": "a b " * 2_000_000},
    "token ids": {"prompt": [1] * 2_000_000},
    "wrong items": {"prompt": [None] * 1_000_000},
    "containers": {"prompt": [[]] * 2_000_000},
    "nesting": {"prompt": "a", "x": json.loads("[" * 500 + "]" * 500)},
    "prompts × n": {"prompt": ["a"] * 1_000_000},
    "stop strings": {"prompt": "a", "stop": ["a"] * 1_000_000},
    "logit_bias": {"prompt": "a", "logit_bias": dict.fromkeys(range(500_000), 1)},
    "schema": {"prompt": "a", "guided_json": {"enum": list(range(500_000))}},
    "regex": {"prompt": "a", "guided_regex": "(" * 100_000},
    "lengths": {"prompt": "a", "speculation": {"chain": ["ngram"] * 500_000}},
}
JSON = {"content-type": "application/json"}


async def texts(http: httpx.AsyncClient, body: dict[str, Any]) -> list[str]:
    response = (await http.post("/v1/completions", json=body)).raise_for_status()
    if not body.get("stream"):
        return [choice["text"] for choice in response.json()["choices"]]
    events = [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]
    return ["".join(event["choices"][0]["text"] for event in events)]


async def soak(
    http: httpx.AsyncClient, server: psutil.Process, requests: int, clients: int
) -> None:
    rng, outcomes, memory = random.Random(0), Counter[str](), []
    bodies = [
        {"prompt": " ".join(rng.choices(WORDS, k=rng.randint(2, 30))), "seed": i, "max_tokens": 8}
        | EXTRAS[i % len(EXTRAS)]
        for i in range(60)
    ]
    expected = [await texts(http, body | {"speculation": "off"}) for body in bodies]
    numbers = iter(range(requests))

    async def client() -> None:
        for number in numbers:
            index = rng.randrange(len(bodies))
            if number % 10 == 0:
                response = await http.post(
                    "/v1/completions", content=rng.choice(MALFORMED), headers=JSON
                )
                outcomes[f"malformed: {response.status_code}"] += 1
            elif number % 10 == 1:
                with suppress(TimeoutError):
                    async with asyncio.timeout(rng.random()):
                        await texts(http, bodies[index] | {"max_tokens": 999, "ignore_eos": True})
                outcomes["abandoned"] += 1
            else:
                outcomes[
                    "right" if await texts(http, bodies[index]) == expected[index] else "WRONG"
                ] += 1
            if number % (requests // 10) == 0:
                memory.append(server.memory_info().rss >> 20)

    await asyncio.gather(*(client() for _ in range(clients)))
    print(dict(outcomes), f"\nMiB held, by tenths of the run: {memory}")


async def overload(http: httpx.AsyncClient) -> None:
    """On bare sockets: with this many connections, httpx itself takes seconds."""
    body = json.dumps({"prompt": "a", "max_tokens": 64, "ignore_eos": True})
    head = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"

    async def one(delay: float) -> tuple[int, float]:
        await asyncio.sleep(delay)
        began = time.perf_counter()
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        status = int((await reader.readline()).split()[1])
        writer.close()
        return status, 1000 * (time.perf_counter() - began)

    results = await asyncio.gather(*(one(i / 250) for i in range(10 * QUEUE)))
    refusals = [ms for status, ms in results if status == 429]
    print("Overload:", dict(Counter(status for status, _ in results)))
    print(f"A 429 takes {median(refusals):.0f} ms, and at most {max(refusals):.0f}")


async def oversized(http: httpx.AsyncClient, server: psutil.Process) -> None:
    cap = server.memory_info().data + (512 << 20)
    server.rlimit(resource.RLIMIT_DATA, (cap, cap))
    for name, body in OVERSIZED.items():
        content, began = json.dumps(body), time.perf_counter()
        response = await http.post("/v1/completions", content=content, headers=JSON)
        ms = 1000 * (time.perf_counter() - began)
        print(f"Too much {name}: {response.status_code} in {ms:.0f} ms")


def main(pool: str = "smollm2-small", requests: int = 2000, clients: int = 64) -> None:
    async def run(url: str, server: psutil.Process) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=url, timeout=600, limits=limits, trust_env=False
        ) as http:
            await soak(http, server, requests, clients)
            await overload(http)
            await oversized(http, server)
            metrics = (await http.get("/metrics")).text.split("\n")
            print(
                *(line for line in metrics if line.startswith("specrouter:kv_cache_usage")),
                sep="\n",
            )

    with served(pool, "--max-queue", str(QUEUE), "--kv-memory", "400MiB") as (url, server):
        asyncio.run(run(url, server))


if __name__ == "__main__":
    typer.run(main)

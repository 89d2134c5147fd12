"""Mixed, malformed and abandoned requests on tiny models, with scarce pages and admin changes."""

import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import typer
from transformers import AutoModelForCausalLM

from benchmarks.soak_server import STEPS
from tests import heads, tiny
from tests.live import eventually, serve_process

CONTEXT, KV_MEMORY = 192, "3000KiB"  # 25 pages, where one full context takes 12.
KEYS = ("a", "b", "c")
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"stream": True},
    {"n": 3, "stop": ["e"]},
    {"echo": True, "logprobs": 2},
    {"guided_json": SCHEMA, "stream": True},
    {"top_p": 0.9, "frequency_penalty": 0.5},
    {"prediction": {"content": "abc " * 9}, "temperature": 0},
]
SPECULATIONS = [
    "auto",
    {"chain": ["near", "big"]},
    {"chain": ["twin", "big"], "lengths": [32]},
    {"chain": ["ngram", "big-int4", "far", "big"], "lengths": [2, 2, 4]},
    {"chain": ["head", "big"], "lengths": [3]},
    {"chain": ["head", "near", "big"]},
    {"chain": ["foreign", "big"], "lengths": [3]},
    {"chain": ["foreign", "twin", "big"]},
]
SALTS = [None, None, *"12345678"]
MORE_DRAFTERS = """
[[drafters]]
name = "head"
model = "eagle3/head"

[[drafters]]
name = "foreign"
model = "foreign"
"""
MALFORMED = ["{", "[]", '{"prompt": [-1]}', '{"prompt": "a", "top_p": NaN}', "[" * 999]
HUNG_S = 120


async def ask(port: int, route: str, body: object, key: str = "admin") -> tuple[int, str]:
    """On a bare socket: an HTTP library would take more of the machine than the server does."""
    text = body if isinstance(body, str) else json.dumps(body)
    head = f"host: localhost\r\nauthorization: Bearer {key}\r\ncontent-type: application/json"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            f"{route} HTTP/1.0\r\n{head}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
        )
        response = (await reader.read()).decode()
    finally:
        writer.close()
    return int(response.split()[1]), response.partition("\r\n\r\n")[2]


async def tokens(port: int, body: dict[str, Any], key: str) -> list[list[int]] | int:
    """Each choice's, or else a status."""
    status, text = await ask(port, "POST /v1/completions", body, key)
    if status != 200 or '{"error"' in text:
        return 500 if status == 200 else status
    if not body.get("stream"):
        return [choice["token_ids"] for choice in json.loads(text)["choices"]]
    events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    return [[token for event in events for token in event["choices"][0]["token_ids"]]]


async def soak(port: int, server: psutil.Process, requests: int, clients: int) -> bool:
    rng, outcomes, memory = random.Random(0), Counter[str](), []
    bodies = [
        {"prompt": "".join(rng.choices("abc ", k=rng.randint(1, 70))), "seed": i}
        | {"max_tokens": rng.randint(1, 12), "return_token_ids": True}
        | EXTRAS[i % len(EXTRAS)]
        for i in range(300)
    ]
    for body in bodies[::100]:  # These fill their context.
        body |= {"max_tokens": CONTEXT - len(body["prompt"]), "ignore_eos": True}
    expected = [await tokens(port, body | {"speculation": "off"}, "a") for body in bodies]
    assert all(isinstance(answer, list) for answer in expected)
    numbers = iter(range(requests))

    async def one(number: int) -> str:
        index, key = rng.randrange(len(bodies)), rng.choice(KEYS)
        if number % 100 == 2:
            route, change = rng.choice(
                [
                    ("PUT /admin/chain", {"speculation": rng.choice([*SPECULATIONS, "off"])}),
                    ("PUT /admin/rollout", {"share": rng.choice([0.5, 1]), "audit": 0.1}),
                ]
            )
            return f"admin: {(await ask(port, route, change))[0]}"
        if number % 20 == 0:
            status, _ = await ask(port, "POST /v1/completions", rng.choice(MALFORMED), key)
            return f"malformed: {status}"
        if number % 20 == 1:
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.random() / 10):
                    await tokens(port, bodies[index] | {"max_tokens": 99, "ignore_eos": True}, key)
            return "abandoned"
        choice = {"speculation": rng.choice([None, *SPECULATIONS]), "cache_salt": rng.choice(SALTS)}
        answer = await tokens(port, bodies[index] | choice, key)
        return "right" if answer == expected[index] else f"WRONG: {answer}"[:12]

    async def client() -> None:
        for number in numbers:
            outcomes[await asyncio.wait_for(one(number), HUNG_S)] += 1
            if number % (requests // 10) == 0:
                memory.append(server.memory_info().rss >> 20)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    print(f"In {time.perf_counter() - began:.0f} s: {dict(outcomes)}")
    print(f"MiB held, by tenths of the run: {memory}")
    await asyncio.sleep(10)  # For audits and probes to end.
    pattern = r"(?m)^specrouter:(kv_cache_usage|num_requests|num_preemptions|audit_diff)\S* (\S+)"
    figures = re.findall(pattern, (await ask(port, "GET /metrics", ""))[1])
    print(figures)
    leaks = any(float(value) for name, value in figures if name != "num_preemptions")
    return not leaks and outcomes.keys() == {"right", "abandoned", "malformed: 400", "admin: 200"}


def write_pool(folder: Path) -> Path:
    """The tests' pool, with an EAGLE-3 head and a drafter that has another tokenizer."""
    (folder / "eagle3").mkdir()
    target = heads.eagle3(folder / "eagle3").target
    tiny.write_pools(folder, AutoModelForCausalLM.from_pretrained(target))
    words = tiny.merging(
        [("a", "b"), ("c", "c")], tiny.OTHER_TEMPLATE, ("<end>", "<start>", "<pad>")
    )
    tiny.save(tiny.model(seed=1, vocab_size=len(words)), folder / "foreign", words)
    first, rest = tiny.POOL.split("\n[[drafters]]", 1)
    (folder / "soak.toml").write_text(f"{first}{MORE_DRAFTERS}\n[[drafters]]{rest}")
    return folder / "soak.toml"


def main(requests: int = 100_000, clients: int = 24) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--max-model-len", str(CONTEXT), "--kv-memory", KV_MEMORY, "--max-running", "16"]
        flags += ["--state-dir", folder, "--admin-key", "admin"]
        flags += [word for key in KEYS for word in ("--api-key", key)]
        first = "from benchmarks.soak_server import install; install('big')"
        with serve_process(write_pool(Path(folder)), *flags, first=first) as (server, http):
            print(*(line for line in server.lines if "KV memory" in line), end="")
            run = soak(http.base_url.port, psutil.Process(server.pid), requests, clients)
            sound = asyncio.run(run)
            server.terminate()
            line = eventually(lambda: next((x for x in server.lines if x.startswith(STEPS)), None))
    print(line, end="")
    mixed = json.loads(line.removeprefix(STEPS)).keys() >= {"head", "foreign", "a tree"}
    raise typer.Exit(0 if sound and mixed else 1)


if __name__ == "__main__":
    typer.run(main)

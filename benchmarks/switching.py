"""A server of several models: how long a switch takes, what a load does to a running stream, and
whether answers and memory hold through many switches."""

import json
import random
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import httpx
import psutil
import typer

from benchmarks.peer_servers import peer_server
from benchmarks.workload import ratio
from tests.live import eventually, serve_process

PROMPTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time", "1, 2, 3,")


def main(
    models: Annotated[list[Path], typer.Argument(help="Two or more. The first one is timed.")],
    peer: Annotated[str, typer.Option(help="llama-server's command, without the model.")] = "",
    repeats: int = 6,
    switches: int = 200,
    clients: int = 4,
) -> None:
    with serve_process(*map(str, models), "--max-loaded", "1") as (process, http):
        names = [card["id"] for card in http.get("/v1/models").json()["data"]]
        expected = {(n, seed): answer(http, n, seed) for n in names for seed in range(len(PROMPTS))}
        time_switches(http, names, f"{peer} -m {shlex.quote(str(models[0]))}" * bool(peer), repeats)
        soak(http, process, expected, switches, clients)
    with serve_process(*map(str, models)) as (_, http):
        time_gaps(http, names, repeats)


def body_of(model: str | None, seed: int, tokens: int) -> dict[str, Any]:
    settings = {"seed": seed, "max_tokens": tokens, "ignore_eos": True}
    return {"model": model, "prompt": PROMPTS[seed], **settings}


def answer(http: httpx.Client, model: str, seed: int, tokens: int = 6) -> str:
    reply = http.post("/v1/completions", json=body_of(model, seed, tokens)).raise_for_status()
    return str(reply.json()["choices"][0]["text"])


def unload(http: httpx.Client, *names: str) -> None:
    for name in names:
        http.post("/api/generate", json={"model": name, "keep_alive": 0})
    eventually(lambda: not {m["name"] for m in http.get("/api/ps").json()["models"]} & {*names})


def time_switches(http: httpx.Client, names: list[str], peer: str, repeats: int) -> None:
    """Ours includes unloading the other model, and a first token. The peer's ends at /health."""
    ours, theirs = list[float](), list[float]()
    for _ in range(repeats):
        answer(http, names[1], 0, 1)
        began = time.perf_counter()
        answer(http, names[0], 0, 1)
        ours.append(time.perf_counter() - began)
        if peer:
            began = time.perf_counter()
            with peer_server(peer):
                theirs.append(time.perf_counter() - began)
    print(f"A switch to {names[0]} takes {median(ours):.2f} s")
    if peer:
        print(f"The peer's start takes {median(theirs):.2f} s. Ours ÷ that: {ratio(ours, theirs)}")


def soak(
    http: httpx.Client, process: Any, expected: dict[tuple[str, int], str], count: int, clients: int
) -> None:
    def loads() -> int:
        return sum(line.startswith("Loaded ") for line in process.lines)

    def resident_mib() -> float:
        unload(http, *{name for name, _ in expected})
        time.sleep(1)  # A model is no longer listed once its unloading has begun.
        return psutil.Process(process.pid).memory_info().rss / 2**20

    def client(number: int, until: int) -> list[bool | None]:
        """Whether each answer was the usual one, or None where the client left."""
        rng, results = random.Random(f"{number} {until}"), list[bool | None]()
        while loads() < until:
            name, seed = rng.choice(sorted(expected))
            if rng.random() < 0.2:
                try:
                    body = body_of(name, seed, 200) | {"stream": rng.random() < 0.5}
                    with http.stream("POST", "/v1/completions", json=body, timeout=rng.random()):
                        results.append(None)
                except httpx.TimeoutException:
                    results.append(None)
            else:
                results.append(answer(http, name, seed) == expected[name, seed])
        return results

    sizes, results, first = [resident_mib()], list[bool | None](), loads()
    for until in (first + count // 2, first + count):
        with ThreadPoolExecutor(clients) as threads:
            for each in threads.map(client, range(clients), [until] * clients):
                results += each
        sizes.append(resident_mib())
    print(
        f"{loads() - first} switches: {results.count(True)} answers were the same, "
        f"{results.count(False)} differed, and {results.count(None)} clients left"
    )
    print("MiB with nothing loaded, before, halfway and after:", *(f"{s:.0f}" for s in sizes))
    if False in results:
        raise SystemExit("An answer differed.")


def time_gaps(http: httpx.Client, names: list[str], repeats: int) -> None:
    """The stream is the second model's, and the first is loaded and unloaded beside it."""

    def gaps_during(work: Any) -> list[float]:
        body, times = body_of(names[1], 2, -1) | {"stream": True, "speculation": "off"}, []
        with ThreadPoolExecutor(1) as other, http.stream("POST", "/v1/completions", json=body) as s:
            working = None
            for line in s.iter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"]:
                    times.append(time.perf_counter())
                    working = working or other.submit(work)
                    if working.done() and times[1:]:
                        break
        return [1000 * (later - earlier) for earlier, later in pairwise(times)]

    def load_and_unload() -> None:
        http.post("/api/generate", json={"model": names[0]}).raise_for_status()
        unload(http, names[0])
        time.sleep(0.5)

    for title, work in (("nothing", lambda: time.sleep(2)), ("a load", load_and_unload)):
        gaps = [gap for _ in range(repeats) for gap in gaps_during(work)]
        print(f"A stream's gaps beside {title}: {median(gaps):.0f} ms, and at most {max(gaps):.0f}")


if __name__ == "__main__":
    typer.run(main)

"""`auto` against pinned chains through a real server, on Spec-Bench or on mixed traffic.

The arms take turns on one server. So that none gains from another's turn, that server keeps no
archive and caches no drafter's prompts. The target's are cached beforehand, for all alike.
"""

import random
import tempfile
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import typer

from benchmarks.long_prompts import functions
from benchmarks.race import without_drafters
from benchmarks.workload import by_kind, ratio
from specrouter.bench.peers import UrlArm
from specrouter.bench.results import Journal, Turn
from specrouter.bench.run import run
from specrouter.bench.workload import Task, Traffic
from specrouter.kv.cache import KvCache
from specrouter.speculation.drafters.archive import Archive
from tests.live import serve_process

PIN = "As for `specrouter bench`: 135m:3, ngram:1,135m:3, or with no lengths. Or off."
BURST = "Send only bursts, of this many short answers."

Job = tuple[str, list[Task]]  # Its kind, and requests that are sent at once.


def isolate_arms() -> None:
    """Runs in the server, before it starts."""
    whole = KvCache.of

    def of(pool: Any, *others: Any) -> KvCache:
        return without_drafters(whole(pool, *others), pool)

    mock.patch.object(KvCache, "of", of).start()
    mock.patch.object(Archive, "add", lambda *_: None).start()


class Jobs:
    def __init__(self, prompts: Path, each: int, max_tokens: int, seed: int) -> None:
        self._samples, self._each = by_kind(prompts, 16 * each, seed), each
        self._max_tokens, self._seeds, self._rng = max_tokens, count(), random.Random(seed)

    def spec_bench(self, temperature: float) -> list[Job]:
        samples = self._samples[: 6 * self._each]
        return [self._job(s.category, [s.messages[0]["content"]], temperature) for s in samples]

    def mixed(self) -> list[Job]:
        chat, sums, articles = map(self._texts, ("conversation", "math_reasoning", "summarization"))
        jobs = []
        for i, (name, code) in enumerate(islice(functions(self._rng), self._each)):
            edit = f"```python\n{code}\n```\n\nRewrite all of this, renaming `{name}` to `run`."
            jobs += [
                self._job("chat", [chat[i]], 0.7),
                self._job("arithmetic", [sums[i]], 0),
                self._job("long summary", ["\n\n".join(articles[2 * i : 2 * i + 2])], 0),
                self._job("code edit", [edit], 0, 2 * self._max_tokens),
            ]
        return jobs + self.bursts(8, 1)

    def bursts(self, size: int, temperature: float) -> list[Job]:
        texts = self._texts("qa")
        return [
            self._job("burst", texts[i * size :][:size], temperature, min(40, self._max_tokens))
            for i in range(self._each)
        ]

    def _texts(self, kind: str) -> list[str]:
        """A file that lacks the kind gives its other prompts."""
        samples = [s for s in self._samples if s.category == kind] or self._samples
        return [sample.messages[0]["content"] for sample in samples]

    def _job(self, kind: str, texts: list[str], temperature: float, most: int = 0) -> Job:
        chats, most = ([{"role": "user", "content": t}] for t in texts), most or self._max_tokens
        return kind, [Task(next(self._seeds), kind, chat, 0, most, temperature) for chat in chats]


def main(
    prompts: Path,
    pin: Annotated[list[str], typer.Option(help=PIN)],
    serve: Annotated[str, typer.Option(help="The arguments of `specrouter serve`.")] = "smollm2",
    temperatures: Annotated[list[float] | None, typer.Option("--temperature")] = None,
    mixed: bool = False,
    burst: Annotated[list[int] | None, typer.Option(help=BURST)] = None,
    each: int = 2,
    max_tokens: int = 96,
    seed: int = 0,
) -> None:
    jobs = Jobs(prompts, each, max_tokens, seed)
    runs = {"Mixed traffic": jobs.mixed()} if mixed else {}
    for t in temperatures or [0] * (not mixed):
        runs |= {f"{n} at once, temperature {t}": jobs.bursts(n, t) for n in burst or ()}
        runs |= {} if burst else {f"Spec-Bench, temperature {t}": jobs.spec_bench(t)}
    first = "from benchmarks.pins import isolate_arms; isolate_arms()"
    with serve_process(*serve.split(), first=first) as (_, http):
        target = http.get("/admin/chain").json()["active"]["chain"][-1]
        url = str(http.base_url)
        arms = {name: UrlArm(url, speculation=_parse(name, target)) for name in ["auto", *pin]}
        for title, listed in runs.items():
            turns = [_turns(arms, index, tasks) for index, (_, tasks) in enumerate(listed)]
            _report(title, [kind for kind, _ in listed], turns)


def _parse(arm: str, target: str) -> Any:
    if arm in ("auto", "off"):
        return arm
    names, lengths = zip(*(level.partition(":")[::2] for level in arm.split(",")), strict=True)
    return {"chain": [*names, target], "lengths": [int(n) for n in lengths if n] or None}


def _turns(arms: dict[str, UrlArm], index: int, tasks: list[Task]) -> dict[str, Turn]:
    for task in tasks:
        arms["auto"].answer(replace(task, max_tokens=1), lambda *_: None)
    names = [*arms][index % len(arms) :] + [*arms][: index % len(arms)]
    with tempfile.TemporaryDirectory() as scratch:
        journal = Journal(Path(scratch) / "results.jsonl", {})
        run({n: arms[n] for n in names}, [Traffic(len(tasks))], tasks, journal, lambda _: None)
    turns = {turn.arm: turn for turn in journal.turns.values()}
    answers = {tuple(result.text for result in turn.results) for turn in turns.values()}
    if len(answers) > 1 or any(turn.error for turn in turns.values()):
        raise SystemExit("An arm failed, or the arms' answers differ.")
    return turns


def _report(title: str, kinds: list[str], turns: list[dict[str, Turn]]) -> None:
    """A turn's time counts from its first token."""
    seconds = {name: [_decoding_s(each[name]) for each in turns] for name in turns[0]}
    places = {kind: [i for i, each in enumerate(kinds) if each == kind] for kind in kinds}
    by_kind = {n: [sum(s[i] for i in own) for own in places.values()] for n, s in seconds.items()}
    tokens = sum(result.tokens for each in turns for result in each["auto"].results)
    print(f"\n{title}: {tokens} tokens an arm, and auto takes {sum(seconds['auto']):.1f} s")
    print("| auto's speed ÷ that of | All |", " | ".join(places), "|")
    own = by_kind.pop("auto")
    for name, theirs in by_kind.items():
        cells = " | ".join(f"{a / b:.2f}" for a, b in zip(theirs, own, strict=True))
        print(f"| {name} | {ratio(seconds[name], seconds['auto'])} | {cells} |")
    best = sum(map(min, zip(*by_kind.values(), strict=True)))
    print(f"| The best pin for each job | {best / sum(own):.2f} |", flush=True)


def _decoding_s(turn: Turn) -> float:
    return turn.seconds - min((r.pieces[0][0] for r in turn.results if r.pieces), default=0)


if __name__ == "__main__":
    typer.run(main)

"""The benchmark's bookkeeping, on tiny models. No time is asserted."""

import json
from collections import Counter

import pytest
from fastapi import FastAPI, Response
from typer.testing import CliRunner

from specrouter import SetupError, SpecRouter
from specrouter.bench import run
from specrouter.bench.results import Result, Turn
from specrouter.bench.summary import summarise
from specrouter.bench.workload import Task, Traffic, draw
from specrouter.cli.app import app
from specrouter.profiling.samples import Sample
from specrouter.server.app import create_app
from tests.live import free_port, serve_app

KIND = "<script>$x^$"


@pytest.fixture
def bench(folder, tmp_path):
    lines = [
        {"category": kind, "turns": [f"Question {i}"]} for i, kind in enumerate([KIND, "qa"] * 2)
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def bench(*arms, more=()):
        arguments = [
            "bench",
            "--target",
            folder / "big",
            "--draft",
            folder / "near",
            "--max-tokens",
            12,
        ]
        arguments += ["--prompts", tmp_path / "p.jsonl", "--out", tmp_path / "out", "--requests", 4]
        arguments += [*more, *(part for arm in arms for part in ("--arm", arm))]
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        summary = tmp_path / "out" / "summary.json"
        return done.exit_code, json.loads(summary.read_text())["rows"] if summary.exists() else None

    return bench


def test_every_kind_of_arm_gives_the_same_text_under_every_traffic(bench, folder, tmp_path):
    with SpecRouter(target=folder / "big") as router, serve_app(create_app(router)) as http:
        arms = [
            "off",
            "fixed",
            "chains",
            "auto",
            "transformers",
            "transformers-assisted",
            f"peer={http.base_url}",
        ]
        code, rows = bench(
            *arms, more=["--concurrency", 1, "--concurrency", 3, "--rate", 200, "--context", 80]
        )
    assert (code, {row["identical"] for row in rows}) == (0, {4})
    assert Counter(row["traffic"] for row in rows) == dict.fromkeys(
        ["1 at once", "3 at once", "200 a second"], 11
    )
    steps = {row["arm"]: row["tokens_per_step"] for row in rows[:11]}
    assert (
        steps["off"]
        == steps["transformers"]
        == 1
        < min(steps["near:3"], steps["transformers-assisted"])
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert (page.count("<svg"), "<script" in page, " src=" in page) == (6, False, False)
    assert "&lt;script&gt;$x^$" in page


def test_an_interrupted_run_goes_on_where_it_stopped(bench, tmp_path, monkeypatch):
    turns, turn = [], run._turn

    def counted(arm, traffic, block):
        turns.append((block[0].index, arm.speculation))
        if len(turns) == 6:
            raise KeyboardInterrupt
        return turn(arm, traffic, block)

    monkeypatch.setattr(run, "_turn", counted)
    assert bench("off", "auto") == (130, None)
    with (tmp_path / "out" / "results.jsonl").open("a") as file:
        file.write('{"arm": "cut sho')
    assert [row["requests"] for row in bench("off", "auto")[1]] == [4, 4]
    assert turns[6:] == [(2, "off"), (2, "auto"), (3, "auto"), (3, "off")]
    with pytest.raises(SetupError, match="holds a run with other settings"):
        bench("off", more=["--temperature", 1])
    with pytest.raises(SetupError, match="--arm nobody:3 is not"):
        bench("nobody:3")


def test_a_peer_that_is_down_errs_or_stops_short_gets_no_figures(bench):
    peer, piece = FastAPI(), 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    replies = {
        "refuses": ("", 500),
        "short": (piece, 200),
        "errs": (piece + 'data: {"error": "x"}', 200),
    }
    peer.get("/{name}/models")(lambda: {"data": [{"id": "m"}]})
    peer.post("/{name}/chat/completions")(lambda name: Response(*replies[name]))
    with serve_app(peer) as http:
        urls = [f"{name}={http.base_url.join(name)}" for name in replies]
        code, rows = bench(f"down=http://127.0.0.1:{free_port()}", *urls, "off")
    assert (code, [row.get("failed") for row in rows]) == (1, [4, 4, 4, 4, None])
    assert [row.get("reference") for row in rows] == [None] * 4 + ["off"]


def test_the_figures_follow_from_the_times():
    def turn(arm, pieces):
        result = Result(0, "qa", 5, "text", sum(n for _, n in pieces), pieces, 6, 2)
        return Turn(arm, "1", 0, pieces[-1][0], 10, [result])

    slow = turn("a", [(1.0 + i, 1) for i in range(9)])
    fast = turn("b", [(2.0, 1), (3.0, 4), (4.0, 4)])
    _, row = summarise([slow, fast], "ab", "1")
    assert (
        row.items()
        >= {
            "tokens_per_second": 4,
            "throughput": 2.25,
            "tokens_per_step": 4,
            "acceptance": 0.75,
        }.items()
    )
    assert (row["speedup"], row["first_token_speedup"], row["throughput_ratio"]) == (
        [4],
        [0.5],
        [2.25],
    )
    assert (row["first_token_ms"], row["between_tokens_ms"]) == ([2000] * 3, [250] * 3)


def test_a_workload_has_equal_numbers_of_each_kind_and_poisson_gaps():
    samples = [
        Sample([{"content": str(i)}], kind)
        for i, kind in enumerate(["qa"] * 9 + ["stem", "coding", "rag", "rag"])
    ]
    assert Counter(s.category for s in draw(samples, 6, 0)) == dict.fromkeys(
        ["qa", "conversation", "rag"], 2
    )
    assert len(draw(samples, 1000, 0)) == 1000
    gaps = Traffic(rate=4).gaps([Task(0, "", "", 1, 1, 0)] * 4000)
    assert sum(gaps) == pytest.approx(1000, rel=0.05)

"""`specrouter batch`, on prompt files and on OpenAI's batch files."""

import json
import signal
import subprocess
import sys

import pytest
from starlette.testclient import TestClient

from specrouter import SpecRouter
from specrouter.batch.jobs import read_jobs
from specrouter.batch.output import OutputFile
from specrouter.engine.generation import Generation
from specrouter.engine.scheduler import Scheduler
from specrouter.server.app import create_app
from tests import tiny

PROMPTS = [f"Prompt {number}" for number in range(12)]
HELLO = [{"role": "user", "content": "Hello"}]


def write_lines(path, entries):
    path.write_text("".join((e if isinstance(e, str) else json.dumps(e)) + "\n" for e in entries))
    return path


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def router(folder):
    with SpecRouter(target=folder / "big", threads=1) as router:
        yield router


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.txt", PROMPTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def options(folder, out):
    return ["--out", out, "--target", folder / "big", "--threads", 1, "--max-tokens", 6]


@pytest.fixture
def batch(run, options):
    return lambda file, *more: run("batch", file, *options, *more)


@pytest.fixture
def added(monkeypatch):
    """For each request that reaches the engine: how many were there before it."""
    counts, add = [], Scheduler.add

    def counting(scheduler, *arguments):
        counts.append(len(scheduler.queue))
        add(scheduler, *arguments)

    monkeypatch.setattr(Scheduler, "add", counting)
    return counts


def check_complete(router, out, system=(), **settings):
    settings = {"max_tokens": 6, "temperature": 0} | settings
    chats = ([*system, {"role": "user", "content": prompt}] for prompt in PROMPTS)
    expected = [router.generate(chat, **settings).content for chat in chats]
    found = [(line["index"], line["prompt"], line["text"]) for line in lines_of(out)]
    assert found == list(zip(range(len(PROMPTS)), PROMPTS, expected, strict=True))


def test_prompts_get_the_librarys_answers_in_their_order(batch, prompts, out, router, folder):
    sampling = ["--temperature", 0.9, "--seed", 3, "--system", "Be brief."]
    code, printed = batch(prompts, *sampling, "--draft", folder / "near")
    assert not code
    assert "12/12" in printed.err
    check_complete(
        router, out, [{"role": "system", "content": "Be brief."}], temperature=0.9, seed=3
    )


@pytest.mark.parametrize(
    ("name", "entries", "problems"),
    [
        (
            "p.jsonl",
            [
                {"id": "a", "prompt": "A"},
                '{"prompt": ',
                {"answer": 1},
                '""',
                {"text": "a" * 600},
                '"A"',
            ],
            ["line 2: not valid JSON", "line 3: no prompt", "line 4: the user", "context holds"],
        ),
        (
            "p.csv",
            ["ID,prompt", "a,A", "b,B, c", "c,", "d,A"],
            ["line 3: 3 cells", "line 4: the user"],
        ),
    ],
)
def test_a_bad_prompt_is_its_own_lines_error(batch, tmp_path, out, name, entries, problems):
    code, printed = batch(write_lines(tmp_path / name, entries))
    first, *bad, last = lines_of(out)
    assert not code
    assert (first["custom_id"], first["error"]) == ("a", None)
    assert first["text"] == last["text"] != ""
    for line, problem in zip(bad, problems, strict=True):
        assert problem in line["error"]["message"]
        assert line.keys() == first.keys()
    assert f'"error" in {len(bad)} of' in printed.err


def test_a_prompt_keeps_its_own_id(tmp_path):
    ids = [{"question_id": 0}, {"Id": 1.0}, {"id": 9, "custom_id": "two"}, {}]
    jobs = read_jobs(write_lines(tmp_path / "p.jsonl", [{"prompt": "A", **each} for each in ids]))
    assert [job.custom_id for job in jobs] == [0, 1, "two", None]


def test_requests_get_the_servers_replies(batch, tmp_path, out, router):
    tool = {"type": "function", "function": {"name": "f"}}
    called = {"tools": [tool], "tool_choice": tool, "max_completion_tokens": 100}
    requests = [
        request("long", messages=HELLO, max_tokens=200, ignore_eos=True, n=2, seed=5),
        request("texts", "/v1/completions", prompt=["a", "b"], logprobs=1, temperature=0),
        request("choice", "/chat/completions", messages=HELLO, guided_choice=["yes", "no"]),
        request("response", "/v1/responses", input="Hello", max_tokens=None),
        request("call", messages=[{"role": "user", "content": "a"}], **called),
    ]
    named = [r | {"body": r["body"] | {"model": "gpt-4o", "stream": True}} for r in requests]
    assert not batch(write_lines(tmp_path / "in.jsonl", named), "--seed", 1)[0]

    def answer(body):
        choices = body.get("choices") or [{"text": body["output"][0]["content"]}]
        for call in choices[0].get("message", {}).get("tool_calls", ()):
            del call["id"]
        return body["object"], body["model"], choices, body["usage"]["total_tokens"]

    with TestClient(create_app(router), "http://localhost") as http:
        for asked, line in zip(requests, lines_of(out), strict=True):
            given = {key: value for key, value in asked["body"].items() if value is not None}
            body = {"max_tokens": 6, "seed": 1} | given
            reply = http.post("/v1" + asked["url"].removeprefix("/v1"), json=body).json()
            assert list(line) == ["id", "custom_id", "response", "error"]
            assert (line["custom_id"], line["error"]) == (asked["custom_id"], None)
            assert line["response"]["status_code"] == 200
            assert answer(line["response"]["body"]) == answer(reply)


def test_a_bad_request_is_its_own_lines_error(batch, tmp_path, out):
    good = request("good", messages=HELLO)
    cases = [
        ("{oops", None, "not valid JSON"),
        (good, 200, ""),
        (good, None, "line 2 has the same custom_id"),
        ([1], None, "needs a custom_id"),
        ({**good, "custom_id": "get", "method": "GET"}, None, "must be POST"),
        (request("vectors", "/v1/embeddings", input="a"), 400, "only these as url"),
        (request("typed", messages="Hello"), 400, "messages: Input should be a valid list"),
        (request("hot", messages=HELLO, temperature=-1), 400, "temperature must be"),
        (request("many", "/v1/completions", prompt=["a", "b"], n=200), 400, "prompts × n"),
        (request("regex", messages=HELLO, guided_regex="("), 400, "cannot be enforced"),
        (request("most", messages=HELLO, n=256, max_tokens=1), 200, ""),
    ]
    assert not batch(write_lines(tmp_path / "in.jsonl", [case[0] for case in cases]))[0]
    for line, (_, status, problem) in zip(lines_of(out), cases, strict=True):
        assert (line["response"] or {}).get("status_code") == status
        assert problem in line["error"]["message"] if problem else not line["error"]


def test_a_failure_in_the_engine_is_its_own_lines_error(batch, prompts, out, monkeypatch):
    commit = Generation.commit
    monkeypatch.setattr(
        Generation,
        "commit",
        lambda g, step: 1 / 0 if g.request.name == "line 3" else commit(g, step),
    )
    assert not batch(prompts)[0]
    errors = {line["index"]: line["error"]["code"] for line in lines_of(out) if line["error"]}
    assert errors == {2: "server_error"}


def test_an_engine_that_stops_leaves_its_jobs_for_the_next_run(
    batch, prompts, out, router, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "run_round", lambda _: 1 / 0)
        assert "the engine stopped" in batch(prompts)[0]
    assert not batch(prompts)[0]
    check_complete(router, out)


def test_the_engine_holds_a_full_batch_and_one_that_waits(batch, prompts, added, monkeypatch):
    run_round = Scheduler.run_round
    monkeypatch.setattr(Scheduler, "run_round", lambda s: len(added) >= 4 and run_round(s))
    assert not batch(prompts, "--max-running", 2)[0]
    assert (len(added), max(added)) == (12, 3)


def test_it_goes_on_after_ctrl_c(batch, prompts, out, router, added, monkeypatch):
    append = OutputFile.append

    def interrupted(output, *arguments):
        append(output, *arguments)
        if len(output.missing) == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", interrupted)
        code, printed = batch(prompts)
    assert (code, len(lines_of(out))) == (130, 5)
    assert "the same command goes on" in printed.err
    added.clear()
    assert not batch(prompts, "--max-running", 3)[0]
    assert len(added) == 7
    check_complete(router, out)


def test_it_goes_on_after_sigkill(batch, prompts, out, options, router, added):
    script = (
        "import os; from specrouter.batch.output import OutputFile as O; append = O.append\n"
        "O.append = lambda o, *a: append(o, *a) if o.missing[7:] else os.kill(os.getpid(), 9)\n"
        "from specrouter.cli.app import main; main()"
    )
    command = [sys.executable, "-c", script, "batch", prompts, *map(str, options)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert not batch(prompts)[0]
    assert len(added) == 7
    check_complete(router, out)


def test_a_finished_batch_is_left_alone_and_a_longer_input_extends_it(
    batch, prompts, out, router, added
):
    batch(write_lines(prompts, PROMPTS[:8]))
    before = out.read_bytes()
    code, printed = batch(prompts, "--quiet")
    assert (code, printed.err, out.read_bytes()) == (None, "", before)
    assert not batch(write_lines(prompts, PROMPTS))[0]
    assert len(added) == 12
    check_complete(router, out)


def test_answers_of_other_settings_or_another_model_are_never_mixed(batch, prompts, out, folder):
    batch(prompts)
    out.write_bytes(before := out.read_bytes()[:-9])
    for change in (
        ["--temperature", 1],
        ["--max-tokens", 7],
        ["--system", "Be brief."],
        ["--target", folder / "near"],
        ["--quantization", "int4"],
        ["--max-model-len", 100],
    ):
        assert "another model or other settings" in batch(prompts, *change)[0]
    assert out.read_bytes() == before
    assert not batch(prompts, "--draft", folder / "near", "--temperature", 0)[0]


@pytest.mark.parametrize(
    ("entries", "more", "message"),
    [
        ([], [], "holds no prompts"),
        ([{"answer": "A"}] * 2, [], "line 1: no prompt here"),
        (["[", '{"prompt": "A"},', '{"prompt": "B"},', "]"], [], "not valid JSON"),
        (['"A"'], ["--temperature", 101], "--temperature must be"),
        ([request("a", messages=HELLO)], ["--system", "B"], "leave out --system"),
    ],
)
def test_a_mistake_about_the_whole_batch_writes_nothing(
    batch, tmp_path, out, entries, more, message
):
    assert message in batch(write_lines(tmp_path / "in.jsonl", entries), *more)[0]
    assert not out.exists()


def test_a_model_with_no_template_continues_the_text(run, tmp_path, out):
    words = tiny.tokenizer()
    words.chat_template = None
    base, text = tiny.save(tiny.model(), tmp_path / "base", words), "abc" * 160
    assert not run("batch", write_lines(tmp_path / "p.txt", [text]), "--out", out, "--pool", base)[
        0
    ]
    with SpecRouter(base) as router:
        expected = router.generate(text, temperature=0)
    assert len(expected.token_ids) > 16  # The route's own default.
    assert lines_of(out)[0]["text"] == expected.text

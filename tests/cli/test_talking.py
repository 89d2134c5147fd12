"""`generate` and `chat`, with a pool of their own and as clients of a server."""

import json
import os
import pty
import select
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import count

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, StreamingResponse

from specrouter import SpecRouter
from specrouter.cli.terminal import printable
from specrouter.server.access import Access
from specrouter.server.app import create_app
from tests import tiny
from tests.live import eventually, serve_app

KEY = "clé secrète"


def said(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(scope="module")
def router(folder):
    with SpecRouter(target=folder / "big", drafts=[folder / "near"]) as router:
        yield router


@pytest.fixture(scope="module")
def url(router):
    with serve_app(create_app(router, access=Access(api_keys=(KEY,)))) as http:
        yield str(http.base_url)


@pytest.fixture(params=["here", "server"])
def where(request, folder, url):
    here = ["--target", folder / "big", "--draft", folder / "near"]
    return [
        *(here if request.param == "here" else ["--url", url, "--api-key", KEY]),
        "--max-tokens",
        9,
    ]


@pytest.fixture
def answer(router):
    return lambda messages: router.generate(messages, max_tokens=9, temperature=0).text.lstrip()


@contextmanager
def scripted(reply):
    """A server whose answer is the deltas that `reply` gives for the last message."""
    app, asked = FastAPI(), []
    app.get("/v1/models")(lambda: {"data": [{"id": "scripted"}]})
    app.get("/page/v1/models")(lambda: HTMLResponse("<p>Hello"))

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        asked.append((await request.json())["messages"])
        return StreamingResponse(map(event, reply(asked[-1][-1]["content"])))

    def event(delta):
        whole = delta if "error" in delta else {"choices": [{"delta": delta}]}
        return f"data: {delta if isinstance(delta, str) else json.dumps(whole)}\n\n"

    with serve_app(app) as http:
        yield str(http.base_url).rstrip("/"), asked


def test_generate_reads_standard_input_and_quiet_prints_only_the_answer(run, where, answer):
    code, printed = run("generate", "-", "--quiet", *where, stdin="Où\r\nça?\r\n".encode("utf-16"))
    assert not code
    assert (printed.out, printed.err) == (printable(answer(said("Où\nça?"))) + "\n", "")


def test_colours_and_figures_follow_the_answer(run, where):
    _, printed = run("generate", "Hi", "--colour", *where)
    assert "9 tokens" in printed.out
    assert "big proposed" in printed.out


def test_chat_answers_each_piped_line_after_those_before_it(run, where, answer):
    code, printed = run("chat", "--system", "Be brief.", *where, stdin=b"Hi\r\n\r\n/exit")
    system = {"role": "system", "content": "Be brief."}
    first = answer([system, *said("Hi")])
    second = answer([system, *said("Hi", first, "/exit")])
    assert not code
    assert second != answer(said("/exit"))
    assert printed.out == printable(f"{first}\n{second}\n")
    assert printed.err.count("\n9 tokens") == 2


def test_the_oldest_turns_go_when_the_context_is_full(run, where, answer):
    lines = ["a" * 300, "b" * 300, "c" * 600]
    code, printed = run("chat", *where, stdin="\n".join(lines).encode())
    assert printed.out == printable("".join(answer(said(line)) + "\n" for line in lines[:2]))
    assert printed.err.count("the oldest 2 messages are gone") == 1
    assert "the context holds 512" in code


def test_max_tokens_may_be_more_than_the_context_has_left(run, where):
    code, printed = run("generate", "a" * 400, *where, "--max-tokens", 10_000)
    assert not code and " tokens" in printed.out


def test_the_context_and_its_memory_can_be_set(run, folder):
    given = "chat", folder / "big", "--max-model-len", 64, "--kv-memory", "8MiB"
    assert "the context holds 64" in run(*given, stdin=b"a" * 100)[0]


def test_a_model_with_no_template_continues_text_and_cannot_chat(run, tmp_path):
    words = tiny.tokenizer()
    words.chat_template = None
    with (
        SpecRouter(tiny.save(tiny.model(), tmp_path / "base", words)) as router,
        serve_app(create_app(router)) as http,
    ):
        expected = printable(router.generate("abc" * 160, temperature=0).text) + "\n"
        assert len(expected) > 17  # The route's own default is 16 tokens.
        for where in (
            ["--url", f"{http.base_url.netloc.decode()}/v1/"],
            ["--pool", tmp_path / "base"],
        ):
            assert run("generate", "abc" * 160, "--quiet", *where)[1].out == expected
        assert "has no chat template; choose" in run("chat", "--url", http.base_url)[0]


def test_what_is_typed_comes_before_a_variable(run, url, folder, monkeypatch):
    monkeypatch.setenv("SPECROUTER_URL", url)
    monkeypatch.setenv("SPECROUTER_POOL", "unknown")
    assert "needs a key; give it with --api-key" in run("generate", "Hi")[0]
    assert "did not accept the key" in run("generate", "Hi", "--api-key", "other")[0]
    assert "no pool or pool file named 'typed'" in run("generate", "Hi", "--pool", "typed")[0]


def test_thinking_stays_out_of_the_answer_and_the_history_and_text_stays_text(run):
    deltas = [{"reasoning": "Hm\x1b[2J"}, {"content": "Yes\x1b]0;x\x07"}, "[DONE]"]
    with scripted(lambda _: deltas) as (url, asked):
        _, printed = run("chat", "--url", url, stdin=b"a\nb\n")
        assert run("generate", "a", "--quiet", "--url", url)[1].err == ""
    assert printed.out == "Yes\ufffd]0;x\ufffd\n" * 2
    assert printed.err.count("Hm\ufffd[2J\n") == 2
    assert asked[1] == said("a", "Yes\x1b]0;x\x07", "b")


def test_a_server_that_fails_is_one_line(run):
    ends = {"cut": [], "failed": [{"error": {"message": "the engine stopped"}}]}
    with scripted(lambda message: [{"content": "So"}, *ends[message]]) as (url, _):
        assert "stopped before the answer ended" in run("generate", "cut", "--url", url)[0]
        assert run("generate", "failed", "--url", url)[0] == "Error: the engine stopped"
        for path in ("/page", "/nothing"):
            assert "does not answer as an OpenAI" in run("chat", "--url", url + path)[0]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        code, _ = run("chat", "--url", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert "(Connection refused); check --url" in code


def test_at_a_terminal_lines_are_edited_and_recalled_and_ctrl_c_stops_an_answer():
    over = threading.Event()

    def reply(message):
        yield {"content": "So"}
        while message == "long" and not over.wait(0.05):
            yield {}
        yield "[DONE]"

    script = (
        "import os, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "os.close(os.open(os.ttyname(0), os.O_RDWR))\n"  # It becomes this process's terminal.
        "from specrouter.cli.app import main; main()"
    )
    (keys, terminal), screen, prompts = pty.openpty(), bytearray(), count(1)
    options = {
        "stdin": terminal,
        "stderr": terminal,
        "stdout": subprocess.PIPE,
        "start_new_session": True,
    }
    options["env"] = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def shown():
        while select.select([keys], [], [], 0)[0]:
            screen.extend(os.read(keys, 4096))
        return screen

    def press(text):
        number = next(prompts)  # Each prompt turns bracketed paste on, once.
        eventually(lambda: shown().count(b"\x1b[?2004h") == number, 30)
        os.write(keys, text.encode())

    with (
        scripted(reply) as (url, asked),
        subprocess.Popen([sys.executable, "-c", script, "chat", "--url", url], **options) as chat,
    ):
        try:
            press("lng\x1b[D\x1b[Do\r")
            assert chat.stdout.read(2) == b"So"
            os.write(keys, b"\x03")
            press("half a thought\x03")
            press("\x1b[200~two\nlines\x1b[201~\r")
            press("/clear\r")
            press("\x10\x10!\r")
            press("\x04")
            assert chat.communicate(timeout=30)[0] == b"\nSo\nSo\n"
        finally:
            over.set()
            chat.kill()
            os.close(keys)
            os.close(terminal)
    assert chat.returncode == 0
    assert asked == [said("long"), said("long", "So", "two\nlines"), said("two\nlines!")]


def test_chat_takes_a_model_as_serve_does(run, folder, answer):
    code, printed = run("chat", folder / "big", "--max-tokens", 12, stdin=b"Hello\n")
    assert not code
    assert printed.out.startswith(printable(answer(said("Hello")))[:8])
    for other in (["--pool", "smollm2"], ["--url", "localhost:1"]):
        code, _ = run("chat", folder / "big", *other)
        assert "not both" in code or "leave out the model or --url" in code

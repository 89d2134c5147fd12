import json
import re
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from specrouter import SpecRouter
from specrouter.cli.flags import parse_size
from specrouter.files import shipped


def test_version_and_pools_answer_without_the_engine():
    script = (
        "import sys; from specrouter.cli.app import main\n"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'specrouter.engine']))\n"
        "for sys.argv[1:] in ['--version'], ['pools']:\n"
        "    try: main()\n"
        "    except SystemExit as exit: assert not exit.code"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"specrouter {version('specrouter')}\n")
    names = re.findall(r"(?m)^(\S+)  ", done.stdout)
    assert sorted(names) == sorted(path.stem for path in shipped("chains").glob("*.toml"))
    assert re.search(r"smollm2 .*1.7B-Instruct.* 135m, 360m, 1.7b-int4.*default", done.stdout)


def test_generate_streams_the_answer_and_then_its_chain_and_speed(run, folder, monkeypatch):
    monkeypatch.setenv("SPECROUTER_MAX_TOKENS", "12")
    code, printed = run("generate", "Hi", "--target", folder / "big", "--draft", folder / "near")
    assert not code
    assert re.search(r"\nChain .*big: \d+ steps\n12 tokens, [\d.]+ tokens/s", printed.out)


def test_profile_prints_a_verdict_and_writes_what_the_next_start_uses(run, folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n" + "too long " * 100)
    pool, state = folder / "tiny.toml", tmp_path / "state"
    code, printed = run(
        "profile", pool, "--prompts", tmp_path / "prompts.txt", "--state-dir", state
    )
    assert not code
    for part in (
        "Latency",
        "near → big",
        "Speed-up",
        "Verdict: speculation",
        "from 2 of 3 prompts",
    ):
        assert part in printed.out
    stored = json.loads((state / "profiles" / "tiny.json").read_text())
    with SpecRouter(pool, state_dir=state) as router:
        live = router.profile()
    assert live["models"][0]["ms_by_rows"] == pytest.approx(stored["models"][0]["ms_by_rows"])
    acceptance = {
        p["drafter"]: p["acceptance"]
        for p in live["pairs"]
        if (p["verifier"], p["temperature"]) == ("big", 0)
    }
    assert acceptance["twin"] > acceptance["near"] > acceptance["far"] > acceptance["ngram"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            ["serve", "smolm2", "--port", "0"],
            "no pool or pool file named 'smolm2': use gemma3-4b, gpt2, granite4-micro, llama3-70b",
        ),
        (["generate", "Hi", "--target", "./nowhere"], "there is no folder ./nowhere"),
        (
            ["generate", "Hi", "--target", "not a/valid/id"],
            "could not be downloaded; check the name",
        ),
        (["generate", "Hi", "--draft", "x"], "--draft needs --target"),
        (["generate", "-"], "standard input is empty"),
        (["chat", "--url", "localhost", "--pool", "gpt2"], "leave out --pool or --url"),
        (["chat", "--url", "file:///a"], "write it like http://"),
        (["chta"], "No such command"),
        (["generate", "Hi", "--threads", "0"], "threads is 0"),
        (["generate", "Hi", "--backend", "gpu"], "use auto, native, triton, torch"),
        (["serve", "--port", "0", "--kv-memory", "lots"], "'lots' is not a size"),
        (["serve", "--port", "0", "--api-key", " "], "a key is empty"),
        (["serve", "--port", "x"], "--port"),
        (["profile", "--prompts", "nothing.txt"], "cannot read nothing.txt"),
        (["profile", "a" * 300], "File name too long"),
        (["profile", "--out", "."], "cannot write ."),
    ],
)
def test_a_mistake_is_one_line(run, arguments, cause):
    code, printed = run(*arguments)
    message = code if isinstance(code, str) else printed.err.strip()
    assert code
    assert cause in message
    assert "\n" not in message


def test_a_taken_port_is_found_before_anything_loads(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _ = run("serve", "--target", "./nowhere", "--port", taken.getsockname()[1])
    assert "already in use; choose another --port" in code


def test_sizes():
    assert [parse_size(text) for text in ("100", "1.5GB", "2 MiB", "3k")] == [
        100,
        15 * 10**8,
        2**21,
        3000,
    ]


def test_serve_takes_one_key_from_the_environment_answers_and_stops_cleanly(folder, monkeypatch):
    monkeypatch.setenv("SPECROUTER_API_KEY", "my long secret")
    command = [Path(sys.executable).with_name("specrouter"), "serve", folder / "tiny.toml"]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[3][:-1]
            refused, reply = (
                httpx.post(
                    f"{url}/completions",
                    json={"prompt": "abc"},
                    headers={"authorization": f"Bearer {key}"},
                    trust_env=False,
                    timeout=60,
                )
                for key in ("my", "my long secret")
            )
            assert (refused.status_code, reply.status_code) == (401, 200)
            assert reply.json()["usage"]["prompt_tokens"] == 3
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()

"""Limits, slow clients, hangs and shutdown."""

import json
import os
import signal
import socket
import threading
from contextlib import ExitStack
from itertools import product

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter import EngineError, SpecRouter
from specrouter.chat.parser import FormatParser
from specrouter.server import answering
from specrouter.server.access import Access
from specrouter.server.apis.openai import replies
from tests.live import serve_process

LONG = {"prompt": "abc", "max_tokens": 400, "ignore_eos": True, "stream": True}
SHORT = {"prompt": "abc", "max_tokens": 3, "ignore_eos": True}


def events(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_a_stream_whose_parser_fails_ends_with_an_error_event(http, monkeypatch):
    monkeypatch.setattr(FormatParser, "feed", lambda *_: 1 / 0)
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "stream": True}
    reply = http.post("/v1/chat/completions", json=body)
    *_, last = events(reply.text.splitlines())
    assert last["error"]["message"].endswith(reply.headers["x-request-id"])
    assert http.post("/v1/completions", json=SHORT).status_code == 200


def test_a_full_queue_answers_429_and_then_recovers(serving, folder, held):
    with (
        SpecRouter(target=folder / "big", max_running=1, max_queue=2) as router,
        serving(router=router) as http,
        ExitStack() as stack,
    ):
        admitted = [
            stack.enter_context(http.stream("POST", "/v1/completions", json=LONG)) for _ in range(3)
        ]
        for body in (SHORT, LONG):
            refused = http.post("/v1/completions", json=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert http.post("/v1/completions", json=SHORT | {"n": 4}).json()["error"]["param"] == "n"
        held.set()
        for response in admitted:
            assert events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
        assert http.post("/v1/completions", json=SHORT).status_code == 200


def test_the_choices_of_a_request_do_not_overshoot_the_queue(serving, folder, held):
    with (
        SpecRouter(target=folder / "big", max_running=1, max_queue=2) as router,
        serving(router=router) as http,
        http.stream("POST", "/v1/completions", json=LONG),
    ):
        assert http.post("/v1/completions", json=SHORT | {"n": 3}).status_code == 429


def test_a_silent_stream_sends_comments(http, held, monkeypatch):
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.05)
    with http.stream("POST", "/v1/completions", json=SHORT | {"stream": True}) as response:
        lines = response.iter_lines()
        assert ": waiting" in lines
        held.set()
        assert events(lines)[-1]["choices"][0]["finish_reason"] == "length"


def test_too_many_logprobs_to_hold_must_be_streamed(http, monkeypatch):
    monkeypatch.setattr(replies, "MAX_LOGPROB_ENTRIES", 50)
    body = SHORT | {"logprobs": 20}
    assert http.post("/v1/completions", json=body).json()["error"]["param"] == "logprobs"
    assert "error" not in http.post("/v1/completions", json=body | {"stream": True}).text


def test_a_connection_that_never_completes_a_header_is_closed(folder):
    brief = "from specrouter.server import running; running.SILENCE_S = 1"
    whole, half = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n", b"GET /health HT"
    with serve_process("--target", folder / "big", first=brief) as (_, http), ExitStack() as stack:
        address = http.base_url.host, http.base_url.port
        sockets = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(3)]
        sockets[1].sendall(half)
        sockets[2].sendall(whole)
        sockets[2].recv(1)
        sockets[2].sendall(half)
        assert [each.makefile("rb").read()[-5:] for each in sockets] == [b"", b"", b'"ok"}']


def test_a_request_past_its_time_limit_is_ended(serving, router, held):
    with serving(request_timeout=0.2) as http:
        whole = http.post("/v1/completions", json=SHORT)
        streamed = events(http.post("/v1/completions", json=LONG).iter_lines())
    assert (whole.status_code, streamed[-1]) == (504, whole.json())
    assert not router.engine.call(lambda control: sum(control.occupancy()[:2])).result()


def test_a_reader_that_stalls_holds_up_nobody(http, router):
    body = json.dumps(LONG | {"n": 32, "logprobs": 20})  # More than any socket buffers.
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect((http.base_url.host, http.base_url.port))
        head = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        stalled.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        # It waits for a place among the 32 that run, so they must finish unread.
        assert http.post("/v1/completions", json=SHORT).status_code == 200


@pytest.mark.parametrize("slow", ["tokenising", "compiling"])
def test_preparing_one_request_blocks_no_other(http, router, monkeypatch, slow):
    entered, release = threading.Event(), threading.Event()
    owner, name = (
        (router.pool.tokenizer, "render_chat")
        if slow == "tokenising"
        else (answering, "compile_grammar")
    )
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: (entered.set(), release.wait(60)) and real(*a))
    body = {"messages": [{"role": "user", "content": "a"}], "guided_choice": ["b"]}
    waiting = threading.Thread(target=lambda: http.post("/v1/chat/completions", json=body))
    waiting.start()
    assert entered.wait(60)
    assert http.post("/v1/completions", json=SHORT, timeout=30).status_code == 200
    release.set()
    waiting.join()


@pytest.mark.parametrize("fault", ["hung", "dead"])
def test_a_hung_step_or_a_dead_device_fails_requests_and_health(serving, folder, fault):
    release = threading.Event()
    with (
        SpecRouter(target=folder / "big", step_timeout=1) as router,
        serving(router=router) as http,
    ):
        router.pool.models["big"].executor.forward = lambda _: (
            fault == "hung" and release.wait(60),
            1 / 0,
        )
        assert http.post("/v1/completions", json=SHORT).status_code == 500
        assert isinstance(router.engine.failure.result(60), EngineError)
        assert http.get("/health").status_code == 503
        assert http.post("/v1/completions", json=SHORT).status_code == 500
    release.set()


def server_process(folder, seconds_a_round, *flags):
    slow = (
        "import time; from specrouter.engine.scheduler import Scheduler as S\n"
        f"S.run_round = lambda s, run=S.run_round: (time.sleep({seconds_a_round}), run(s))[1]"
    )
    return serve_process("--target", folder / "big", *flags, first=slow)


def test_sigterm_drains_requests_up_to_the_deadline(folder):
    with (
        server_process(folder, 0.05, "--drain-timeout", "3") as (process, http),
        ExitStack() as stack,
    ):
        short, long = (
            stack.enter_context(
                http.stream("POST", "/v1/completions", json=body | {"speculation": "off"})
            )
            for body in (LONG | {"max_tokens": 10}, LONG)
        )
        process.send_signal(signal.SIGTERM)
        assert events(short.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
        assert events(long.iter_lines())[-1]["error"]["message"] == "the server is shutting down"
        assert process.wait(60) == 0


def test_the_server_exits_non_zero_after_a_hang(folder):
    with server_process(folder, 999, "--step-timeout", "0.5") as (process, http):
        assert "hung" in http.post("/v1/completions", json=SHORT).json()["error"]["message"]
        assert process.wait(60) == 1


def test_cors_is_off_unless_origins_are_listed(http, serving):
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    assert (
        "access-control-allow-origin" not in http.options("/v1/completions", headers=asking).headers
    )
    with serving(Access(api_keys=("k",), origins=("https://app.example",))) as other:
        headers = other.options("/v1/completions", headers=asking).headers
        assert (headers["access-control-allow-origin"], "x-request-id" in headers) == (
            asking["origin"],
            True,
        )
        assert other.options(
            "/v1/completions", headers=asking | {"origin": "https://b.example"}
        ).is_error


def test_generated_requests_get_the_responses_that_the_spec_describes(serving, folder):
    """SPEC_EXAMPLES=150 makes it a long run."""
    names = ["status_code", "content_type", "response_schema"]
    checks = [getattr(schemathesis.checks, f"{name}_conformance") for name in names]
    checks.append(schemathesis.checks.not_a_server_error)
    with SpecRouter(folder / "tiny.toml") as router, serving(router=router) as http:
        spec = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
        for operation, mode in product(spec.get_all_operations(), schemathesis.GenerationMode):
            operation = operation.ok()
            if mode.is_negative and not operation.body:
                continue

            @settings(max_examples=int(os.environ.get("SPEC_EXAMPLES", 15)))
            @given(operation.as_strategy(generation_mode=mode), st.booleans())
            def check(case, sensible):
                if sensible and isinstance(case.body, dict):  # Gets past the first refusals.
                    case.body = {k: v for k, v in case.body.items() if k != "model"} | {
                        "max_tokens": 5
                    }
                case.call_and_validate(base_url=str(http.base_url), checks=checks)

            check()
        assert router.engine.is_running

"""Behind a proxy, and at the wrong address."""

import gzip
import socket

import pytest

from specrouter import SetupError
from specrouter.server.access import Access

BODY = {"prompt": "a", "max_tokens": 1}


def test_listed_hosts_and_a_root_path_get_in_but_never_round_a_guard(serving):
    with serving(Access(hosts=("LLM.example.test",), root_path="/llm")) as http:

        def status(path, host):
            return http.get(path, headers={"host": host}).status_code

        for root in ("", "/llm"):  # A proxy may take the root off, or leave it on.
            assert status(f"{root}/v1/models", "llm.example.test:443") == 200
            assert status(f"{root}/v1/models", "other.example.test") == 403
            assert status(f"{root}/admin/chain", "llm.example.test") == 403
            assert status(f"{root}/admin/chain", "localhost") == 403
        assert status("/llm/llm/admin/chain", "llm.example.test") == 404
        assert http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        for door in ("/", "/llm", "/llm/"):
            assert http.get(door).headers["location"] == "/llm/dashboard"
        moved = http.post("/llm/v1/completions/?a=1", json=BODY, follow_redirects=True)
        assert (moved.status_code, moved.url.raw_path) == (200, b"/llm/v1/completions?a=1")
        assert http.get("/llm/v1/model").json()["error"]["message"].endswith(" /llm/v1/models")


@pytest.mark.parametrize(
    "mark", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Via"]
)
def test_a_request_that_a_proxy_marks_is_from_outside_whatever_its_host(http, mark):
    assert http.get("/admin/chain").status_code == 200
    for value in ("127.0.0.1", ""):
        assert http.get("/admin/chain", headers={mark: value}).status_code == 403
        assert http.put("/admin/rollout", json={}, headers={mark: value}).status_code == 403
        assert http.get("/v1/models", headers={mark: value}).status_code == 200


def test_a_request_as_nginx_passes_it_on_is_from_outside(http):
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(b"GET /admin/chain HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert b" 403 " in connection.recv(100)


def test_the_admin_key_opens_admin_through_a_proxy(serving):
    with serving(Access(admin_key="right", root_path="/llm")) as http:
        for key, status in (("right", 200), ("wrong", 401)):
            headers = {"x-api-key": key, "via": "1.1 proxy"}
            assert http.get("/llm/admin/chain", headers=headers).status_code == status


def test_a_stream_tells_nginx_not_to_buffer_it(http):
    reply = http.post("/v1/completions", json=BODY | {"stream": True})
    assert reply.headers["x-accel-buffering"] == "no"


@pytest.mark.parametrize("wrong", [{"root_path": "llm"}, {"hosts": ("https://a.test",)}])
def test_a_malformed_option_is_refused(wrong):
    with pytest.raises(SetupError, match="write it like"):
        Access(**wrong)


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/v1//completions", "/v1/completions"),
        ("/completions", "/v1/completions"),
        ("/v1/v1/completions", "/v1/completions"),
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/messages", "/v1/messages"),
        ("/v1/tokenize", "/tokenize"),
    ],
)
def test_a_404_names_the_nearest_route(http, path, nearest):
    reply = http.post(path, json=BODY)
    assert reply.status_code == 404
    assert reply.json()["error"]["message"].endswith(f"the nearest is {nearest}")


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/api/chat", "the nearest is /api/chat"),
        ("/generate", "use /v1/completions"),
        ("/api/v0/models", "use /v1/models"),
        ("/apply-template", "send the chat to /tokenize"),
        ("/embedding", "use /v1/embeddings"),
        ("/v1/audio/speech", "this server reads and writes only text"),
    ],
)
def test_a_404_for_another_servers_route_says_what_to_do(http, path, advice):
    reply = http.post(path, json=BODY)
    error = reply.json()["error"]
    message = error if path.startswith("/api/") else error["message"]
    assert (reply.status_code, message.split("; ")[1]) == (404, advice)


def test_a_compressed_body_is_refused_by_its_encoding(http):
    reply = http.post(
        "/v1/completions", content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"}
    )
    assert (reply.status_code, "gzip" in reply.json()["error"]["message"]) == (415, True)

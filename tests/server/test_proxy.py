"""Behind a proxy, and at the wrong address."""

import gzip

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
            assert status(f"{root}/admin/chain", "localhost") == 200
        assert status("/llm/llm/admin/chain", "llm.example.test") == 404
        assert http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        for door in ("/", "/llm", "/llm/"):
            assert http.get(door).headers["location"] == "/llm/dashboard"
        moved = http.post("/llm/v1/completions/?a=1", json=BODY, follow_redirects=True)
        assert (moved.status_code, moved.url.raw_path) == (200, b"/llm/v1/completions?a=1")
        assert http.get("/llm/v1/model").json()["error"]["message"].endswith(" /llm/v1/models")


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


def test_a_compressed_body_is_refused_by_its_encoding(http):
    reply = http.post(
        "/v1/completions", content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"}
    )
    assert (reply.status_code, "gzip" in reply.json()["error"]["message"]) == (415, True)

import pytest

from specrouter.server.access import Access
from specrouter.server.dashboard import FILES

BODY = {"prompt": "abc", "max_tokens": 40, "temperature": 0, "ignore_eos": True}
PIN = {"chain": ["near", "big"], "lengths": [3]}


def chains_used(http):
    metrics = http.post("/v1/completions", json=BODY).json()["metrics"]["speculative_decoding"]
    return [entry["chain"] for entry in metrics["chains"]]


def test_the_chain_report_ranks_candidates_and_shows_what_ran(http):
    for _ in range(3):
        used = chains_used(http)
    report = http.get("/admin/chain").json()
    times = [candidate["predicted_ms_per_token"] for candidate in report["candidates"]]
    assert times == sorted(times)
    assert [c["predicted_speedup"] for c in report["candidates"] if c["chain"] == ["big"]] == [1]
    assert all(len(c["lengths"]) == len(c["chain"]) - 1 for c in report["candidates"])
    assert used
    assert report["active"]["observed_ms_per_token"] > 0
    assert report["active"]["reason"]
    assert (report["speculation"], report["promise"]) == ("auto", "bitwise")


def test_a_pin_takes_effect_and_a_bad_one_changes_nothing(http):
    try:
        active = http.put("/admin/chain", json={"speculation": PIN}).json()["active"]
        assert {key: active[key] for key in PIN} == PIN
        for bad in ({"speculation": {"chain": ["nobody", "big"]}}, {}, {"speculation": None}):
            assert http.put("/admin/chain", json=bad).status_code == 400
        assert chains_used(http) == [PIN["chain"]]
        assert http.put("/admin/chain", json={"speculation": "off"}).json()["speculation"] == "off"
        assert chains_used(http) == [["big"]]
    finally:
        assert (
            http.put("/admin/chain", json={"speculation": "auto"}).json()["speculation"] == "auto"
        )


def test_the_profile_shows_models_and_the_pairs_that_ran(http):
    http.post("/v1/completions", json=BODY | {"speculation": PIN, "max_tokens": 200})
    profile = http.get("/admin/profile").json()
    target = profile["models"][-1]
    assert (target["name"], target["backend"], target["device"]) == ("big", "native", "cpu")
    [pair] = [
        p
        for p in profile["pairs"]
        if (p["drafter"], p["verifier"], p["temperature"]) == ("near", "big", 0)
    ]
    assert pair["acceptance"] > 0.5
    assert pair["kl"] > 0


@pytest.mark.parametrize(
    ("access", "key", "statuses"),
    [
        (Access(), None, [200, 200, 200]),
        (Access("0.0.0.0"), None, [200, 200, 403]),
        (Access(api_keys=("user",)), None, [200, 401, 403]),
        (Access(api_keys=("user",)), "user", [200, 200, 403]),
        (Access(admin_key="boss"), None, [200, 200, 401]),
        (Access("0.0.0.0", ("user",), "boss"), "user", [200, 200, 401]),
        (Access("0.0.0.0", ("user",), "boss"), "boss", [200, 200, 200]),
        (Access("0.0.0.0", ("user",), "boss"), "wrong", [200, 401, 401]),
    ],
)
def test_who_gets_in(serving, access, key, statuses):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with serving(access) as http:
        paths = ("/health", "/v1/models", "/admin/chain")
        assert [http.get(path, headers=headers).status_code for path in paths] == statuses


def test_a_loopback_server_answers_only_to_local_names(http):
    hosts = ("localhost:1", "[::1]:1", "[::1]", "127.0.0.1", "rebound.example:8000")
    assert [http.get("/v1/models", headers={"host": h}).status_code for h in hosts] == [200] * 4 + [
        403
    ]


def test_only_the_pages_open_without_a_key_and_they_are_the_same_on_every_server(serving, chatty):
    with serving(Access(api_keys=("user",), admin_key="boss")) as http:
        for path in ("/", "/dashboard/", "/docs/", *FILES):
            ours, theirs = (each.get(path, follow_redirects=True) for each in (http, chatty.http))
            assert (ours.status_code, ours.content) == (200, theirs.content)
        for path in ("/openapi.json", "/dashboard/__init__.py", "/docs/other", "/metrics"):
            assert http.get(path).status_code == 401


def test_every_body_has_an_example_that_is_served(serving, chatty):
    with serving(router=chatty.router) as http:
        statuses = {
            path: http.request(method, path, json=body["content"]["application/json"]["example"])
            for path, operations in http.get("/openapi.json").json()["paths"].items()
            for method, operation in operations.items()
            if (body := operation.get("requestBody"))
        }
    assert {"/infill", "/admin/slo"} <= statuses.keys()
    refused = {path: reply.text for path, reply in statuses.items() if reply.status_code != 200}
    assert refused.keys() == {"/v1/embeddings", "/v1/rerank", "/api/embed", "/api/embeddings"}
    assert all("this server has no model that can" in text for text in refused.values())

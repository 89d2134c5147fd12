import json
import re
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from specrouter import SetupError, SpecRouter
from specrouter.monitoring.settings import Settings, read_settings
from specrouter.server.access import Access
from specrouter.server.app import create_app
from tests.live import eventually, serve_app, serve_process, trip_the_guard

BODY = {
    "prompt": "a secret prompt that fills two pages",
    "max_tokens": 40,
    "seed": 0,
    "ignore_eos": True,
}
PIN = {"chain": ["far", "near", "big"], "lengths": [2, 4]}


@contextmanager
def restarted(pool, state):
    with SpecRouter(**pool) as router, serve_app(create_app(router, state_file=state)) as http:
        yield http


def test_settings_survive_a_restart_and_a_pin_that_no_longer_fits_is_dropped(
    folder, tmp_path, caplog
):
    state, whole = tmp_path / "admin" / "tiny.json", {"pool": folder / "tiny.toml"}
    with restarted(whole, state) as http:
        http.put("/admin/chain", json={"speculation": PIN})
        http.put("/admin/rollout", json={"share": 0.25, "guard": True})
        http.put("/admin/slo", json={"drift": 0.3})
        for bad in ({"share": 7}, {"shares": 0}, {"share": "0"}, {}, {"audit": 0.5, "share": -1}):
            assert http.put("/admin/rollout", json=bad).status_code == 400
    with restarted(whole, state) as http:
        assert http.get("/admin/chain").json()["active"].items() >= PIN.items()
        assert (
            http.get("/admin/rollout").json().items()
            >= {"share": 0.25, "guard": True, "audit": 0}.items()
        )
        assert http.get("/admin/slo").json()["thresholds"]["drift"] == 0.3
    with restarted({"target": folder / "big"}, state) as http:
        assert http.get("/admin/chain").json()["speculation"] == "auto"
        assert http.get("/admin/rollout").json()["share"] == 0.25
    assert "Dropping the saved pin" in caplog.text


def test_the_guard_is_named_after_a_restart_and_until_the_share_is_raised(folder, tmp_path, caplog):
    state, pool = tmp_path / "s.json", {"pool": folder / "tiny.toml"}

    def reasons(http):
        chain, slo = (http.get(f"/admin/{name}").json() for name in ("chain", "slo"))
        return {chain["active"]["reason"], slo["reason"]}

    with restarted(pool, state) as http:
        http.put("/admin/chain", json={"speculation": PIN})
        cause = trip_the_guard(http)["guard_reason"]
    with restarted(pool, state) as http:
        assert reasons(http) == {f"the guard set the share to 0 in a red zone ({cause})"}
        assert f"The guard set the share to 0 in a red zone ({cause})" in caplog.messages
        assert "\nspecrouter:guard_tripped 1.0\n" in http.get("/metrics").text
        report = http.get("/admin/chain").json()
        assert (report["speculation"], report["pin"]) == ("off", PIN)
        for share in (1, 0):
            assert not http.put("/admin/rollout", json={"share": share}).json()["guard_tripped"]
    with restarted(pool, state) as http:
        assert reasons(http) == {"the share of requests that speculate is set to 0"}
        http.put("/admin/chain", json={"speculation": "off"})
        [both] = reasons(http)
        assert both.startswith("the operator has turned speculation off, and the share")


def test_a_state_file_that_cannot_be_used_is_never_overwritten(folder, tmp_path):
    state, pool = tmp_path / "s.json", {"target": folder / "big"}
    state.write_text('{"version": 1, "sha')
    with restarted(pool, state) as http:
        assert http.put("/admin/rollout", json={"share": 0}).status_code == 200
    assert (tmp_path / "s.corrupt").read_text() == '{"version": 1, "sha'
    with restarted(pool, state / "under-a-file.json") as http:
        reply = http.put("/admin/chain", json={"speculation": "off"}).json()
        assert reply["speculation"] == "off"
        assert "only until a restart" in reply["warning"]
    state.write_text('{"version": 3}')
    with pytest.raises(SetupError, match="format version 3"), restarted(pool, state):
        pass


def test_two_servers_on_one_state_folder_keep_each_others_changes(folder, tmp_path):
    state, pool = tmp_path / "s.json", {"target": folder / "big"}
    with restarted(pool, state) as one, restarted(pool, state) as other:
        assert "warning" not in one.put("/admin/rollout", json={"share": 0.25}).json()
        other.put("/admin/slo", json={"drift": 0.3})
        one.put("/admin/rollout", json={"guard": True})
    assert read_settings(state) == Settings(share=0.25, drift=0.3, guard=True)


def test_a_refusal_leaves_a_log_line_without_the_requests_text(http, caplog):
    with caplog.at_level("INFO", "specrouter.requests"):
        response = http.post("/v1/completions", json=BODY | {"guided_regex": "secret("})
    [fields] = [record.fields for record in caplog.records if record.message == "refused"]
    assert fields == {
        "request": response.headers["x-request-id"],
        "status": 400,
        "method": "POST",
        "path": "/v1/completions",
        "param": "guided_regex",
    }


def test_a_requests_line_has_its_cached_tokens_and_its_speed(http, caplog):
    body = {"prompt": "log " * 20, "max_tokens": 9, "ignore_eos": True}
    with caplog.at_level("INFO", "specrouter.requests"):
        replies = [http.post("/v1/completions", json=body) for _ in range(2)]
        http.get("/admin/chain")  # It waits for the end of the round.
    lines = {r.fields["request"]: r.fields for r in caplog.records if r.message == "request"}
    first, second = (lines[reply.headers["x-request-id"]] for reply in replies)
    cached = replies[1].json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert first["cached_tokens"] == 0 < second["cached_tokens"] == cached
    assert second["tokens_per_second"] > 0 and second["model"] == "tiny"


def test_metrics_agree_with_the_responses(folder):
    with restarted({"pool": folder / "tiny.toml"}, None) as http:
        body = BODY | {"speculation": PIN, "return_proposers": True}
        reply = [http.post("/v1/completions", json=body).json() for _ in range(2)][-1]
        http.post("/v1/completions", json={})
        text = http.get("/metrics").text
    values = {
        (sample.name.removeprefix("specrouter:"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    counts = reply["metrics"]["speculative_decoding"]
    expected = {
        ("spec_decode_num_drafts_total",): 2 * counts["num_spec_steps"],
        ("spec_decode_num_draft_tokens_total",): 2 * counts["num_draft_tokens"],
        ("spec_decode_num_accepted_tokens_total",): 2 * counts["num_accepted_draft_tokens"],
        ("spec_decode_num_accepted_tokens_per_pos_total", "0"): 2
        * sum(counts["acceptance_histogram"][1:]),
        ("level_verdicts_total", "near", "accepted", "big"): 2
        * counts["num_accepted_draft_tokens"],
        ("generation_tokens_total",): 80,
        ("prefix_cache_queries_total",): 72,
        ("prefix_cache_hits_total",): 32,
        ("time_to_first_token_seconds_count",): 2,
        ("e2e_request_latency_seconds_count",): 2,
        ("inter_token_latency_seconds_count",): 2 * counts["chains"][0]["steps"],
        ("num_requests_running",): 0,
        ("num_requests_waiting",): 0,
        ("http_responses_total", "400"): 1,
        ("slo_zone", "unknown"): 1,
        ("guard_tripped",): 0,
    }
    assert {key: values.get(key) for key in expected} == expected
    assert "secret" not in text

    [choice] = reply["choices"]
    proposers = [part["model"] for part in choice["proposers"]]
    assert "".join(part["text"] for part in choice["proposers"]) == choice["text"]
    assert (set(proposers), proposers.count("big")) == (
        set(PIN["chain"]),
        40 - counts["num_accepted_draft_tokens"],
    )


def test_json_logs_have_a_line_for_each_step_and_no_prompt(folder):
    with serve_process("--target", folder / "big", "--log-format", "json", "--log-steps") as (
        process,
        http,
    ):
        response = http.post("/v1/completions", json=BODY)
        eventually(lambda: any('"outcome"' in line for line in process.lines))
    lines = [json.loads(line) for line in process.lines]
    steps = [line for line in lines if line["message"] == "step"]
    assert sum(step["tokens"] for step in steps) == 39
    assert {step["request"] for step in steps} == {response.headers["x-request-id"]}
    assert "secret" not in "".join(process.lines)


def test_one_key_never_hits_anothers_cached_prefix(serving):
    with serving(Access(api_keys=("a", "b"))) as http:
        hits = []
        for key in "aba":
            http.headers["authorization"] = f"Bearer {key}"
            http.post("/v1/completions", json=BODY)
            hits += re.findall(
                r"(?m)^specrouter:prefix_cache_hits_total (\S+)", http.get("/metrics").text
            )
    assert hits == ["0.0", "0.0", "32.0"]

"""Two replicas on a private cluster, and on two Ray nodes, all on the loopback address."""

import ipaddress
import json
import os
import signal
from contextlib import ExitStack

import grpc
import psutil
import pytest

from specrouter import SetupError, SpecRouter
from specrouter.server.replicas.balance import prefix_of, ranked
from specrouter.server.replicas.cluster import private_ray, share_out
from tests import tiny
from tests.live import eventually, serve_process, trip_the_guard

BODY = {"max_tokens": 30, "seed": 1, "ignore_eos": True, "return_token_ids": True}
ENDLESS = {"max_tokens": 60_000, "stream": True, "speculation": "off"}
PIN = {"chain": ["ngram", "big"], "lengths": [3]}


def test_a_prefix_keeps_its_replica_until_that_is_overloaded_or_gone():
    def turns(*texts):
        roles = ["system", "user", "assistant", "user"]
        return prefix_of(
            json.dumps(
                {
                    "messages": [
                        {"role": r, "content": t} for r, t in zip(roles, texts, strict=False)
                    ]
                }
            )
        )

    assert turns("s", "a") == turns("s", "a", "b", "c") != turns("s", "b")
    assert turns("s" * 600, "a") == turns("s" * 600, "b")
    assert {prefix_of(body) for body in (b"", b"[]", b"{}", b'{"prompt": []}', b"\xff")} == {b""}
    assert prefix_of(b'{"messages": []}') == b""
    system, first = {"role": "system", "content": "s"}, {"role": "user", "content": "a"}
    for one, later, other in (
        ({"input": "a"}, {"input": [first, system]}, {"input": "b"}),
        (
            {"system": "s", "messages": [first]},
            {"system": "s", "messages": [first] * 3},
            {"messages": [first]},
        ),
        ({"input_prefix": "a"}, {"input_prefix": "a", "input_suffix": "z"}, {"input_prefix": "b"}),
    ):
        assert (
            prefix_of(json.dumps(one))
            == prefix_of(json.dumps(later))
            != prefix_of(json.dumps(other))
        )
    idle = dict.fromkeys(range(4), 0)
    assert {ranked(b"%d" % n, idle)[0] for n in range(50)} == set(idle)
    first, second, *_ = ranked(b"a", idle)
    assert ranked(b"a", idle | {first: 3})[0] == first
    assert ranked(b"a", idle | {first: 9})[0] == second
    assert ranked(b"a", {i: 0 for i in idle if i != first})[0] == second


def test_replicas_share_out_only_what_is_free():
    nodes = [{"CPU": 8, "GPU": 2}, {"CPU": 4}]
    assert share_out(nodes, {"CPU": 12, "GPU": 2}, 2, None, True) == {"num_cpus": 4, "num_gpus": 1}
    assert share_out(nodes, {"CPU": 7, "GPU": 2}, 2, None, False) == {"num_cpus": 3, "num_gpus": 0}
    assert share_out(nodes[1:], {"CPU": 4}, 2, None, True) == {"num_cpus": 2, "num_gpus": 0}
    with pytest.raises(SetupError, match="too few free CPUs"):
        share_out(nodes, {"CPU": 7}, 2, 4, False)
    for gpus in (0, 1):
        with pytest.raises(SetupError, match=f"a GPU of its own, and the cluster has {gpus} free"):
            share_out(nodes, {"CPU": 7, "GPU": gpus}, 2, None, True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(
        tiny.model(max_position_embeddings=65536), tmp_path_factory.mktemp("long") / "big"
    )


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with private_ray():
        from ray.cluster_utils import Cluster  # Ray reads its environment when it is imported.

        head = {"num_cpus": 1, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1")
            flags = [
                "--replicas",
                "2",
                "--ray-address",
                cluster.address,
                "--state-dir",
                tmp_path_factory.mktemp("state"),
            ]
            with serve_process("--target", model, "--drain-timeout", "0", *flags) as (_, http):
                yield http
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def prompts(http):
    """One that goes to each replica."""
    found = {
        http.post("/v1/completions", json=BODY | {"prompt": p}).headers["x-replica"]: p
        for p in "abcdefgh"
    }
    return [found["0"], found["1"]]


def gauge(http, name):
    lines = [
        line
        for line in http.get("/metrics").text.split("\n")
        if line.startswith(f"specrouter:{name}")
    ]
    return [float(line.split()[-1]) for line in lines]


def replica_processes():
    titled = [
        p
        for p in psutil.Process().children(recursive=True)
        if "ServeReplica" in p.name() + " ".join(p.cmdline())
    ]
    return sorted(titled, key=lambda process: " ".join(process.cmdline()))


def refusals(port):
    """The statuses of calls without a token. A port has only some of these services."""
    methods = [
        "/ray.rpc.NodeInfoGcsService/GetClusterId",
        "/ray.rpc.NodeManagerService/GetSystemConfig",
        "/ray.rpc.ObjectManagerService/Pull",
        "/ray.rpc.CoreWorkerService/NumPendingTasks",
        "/ray.serve.ASGIService/HandleRequest",
    ]
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        calls = [channel.unary_unary(method).future(b"", timeout=60) for method in methods]
        return {call.code().name for call in calls}


@pytest.mark.replicas
def test_a_private_cluster_listens_on_loopback_alone_and_wants_its_token(model):
    careless = "import os; os.environ['RAY_AUTH_MODE'] = 'disabled'"
    flags = "--target", model, "--replicas", "2", "--threads", "1"
    with serve_process(*flags, first=careless) as (process, http):
        http.post("/v1/completions", json=BODY | {"prompt": "a"}).raise_for_status()
        front = psutil.Process(process.pid)
        sockets = [
            (each.name(), *connection.laddr)
            for each in (front, *front.children(recursive=True))
            for connection in each.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len([name for name, *_ in sockets if "ServeRep" in name]) == 4
        for name, host, _ in sockets:
            assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, name
        for name, _, port in sockets:
            if name in ("gcs_server", "raylet") or "ServeRep" in name:
                assert refusals(port) - {"UNIMPLEMENTED"} == {"UNAUTHENTICATED"}, name


@pytest.mark.replicas
def test_replicas_on_two_nodes_answer_as_one_server_does(http, model, prompts):
    assert len({process.ppid() for process in replica_processes()}) == 2
    with SpecRouter(target=model) as router:
        for prompt in prompts:
            expected = router.generate(prompt, max_tokens=30, seed=1, ignore_eos=True).token_ids
            whole = http.post("/v1/completions", json=BODY | {"prompt": prompt}).json()
            lines = http.post(
                "/v1/completions", json=BODY | {"prompt": prompt, "stream": True}
            ).iter_lines()
            pieces = [
                json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")
            ]
            assert (
                whole["choices"][0]["token_ids"]
                == [t for p in pieces for t in p["token_ids"]]
                == expected
            )
    assert http.post("/v1/completions", json={"prompt": [999]}).json()["error"]["param"] == "prompt"
    said = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "stream": True}
    assert "event: message_stop" in http.post("/v1/messages", json=said).text
    assert http.post("/v1/messages", json={}).json()["type"] == "error"
    assert http.post("/v1/responses", json={"input": "a", "max_output_tokens": 3}).json()["output"]
    assert http.get("/v1/responses/resp_1").status_code == 400
    assert "/v1/responses" in http.post("/responses").json()["error"]["message"]
    assert http.get("/v1/models/big").json()["id"] == "big"
    assert {"/v1/completions", "/admin/slo"} <= http.get("/openapi.json").json()["paths"].keys()
    assert http.get("/", follow_redirects=True).url.path == "/dashboard"
    assert http.get("/docs/swagger-ui-bundle.js").status_code == 200
    assert http.put("/admin/chain", json={"speculation": {"chain": ["nobody"]}}).status_code == 400


@pytest.mark.replicas
def test_more_than_five_run_at_once_and_cancellation_passes_through(http, prompts):
    with ExitStack() as stack:
        for prompt in prompts * 7:
            stack.enter_context(
                http.stream("POST", "/v1/completions", json=BODY | ENDLESS | {"prompt": prompt})
            )
        eventually(lambda: gauge(http, "num_requests_running") == [7, 7])
    eventually(lambda: gauge(http, "num_requests_running") == [0, 0], 20)


@pytest.mark.replicas
def test_one_replicas_guard_stops_them_all_and_each_says_so(http):
    cause = trip_the_guard(http)["guard_reason"]
    eventually(lambda: gauge(http, "rollout_share") == [0, 0])
    for replica in (0, 1):
        reason = http.get(f"/admin/chain?replica={replica}").json()["active"]["reason"]
        assert reason == f"the guard set the share to 0 in a red zone ({cause})"
    assert not http.put("/admin/rollout", json={"share": 1, "guard": False}).json()["guard_tripped"]


@pytest.mark.replicas
def test_a_killed_replica_fails_its_own_requests_and_comes_back_with_the_settings(http, prompts):
    http.put("/admin/chain", json={"speculation": PIN})
    assert http.put("/admin/rollout", json={"share": 0.75}).json()["share"] == 0.75
    with ExitStack() as stack:
        doomed, spared = (
            stack.enter_context(
                http.stream("POST", "/v1/completions", json=BODY | ENDLESS | {"prompt": p})
            )
            for p in prompts
        )
        os.kill(replica_processes()[0].pid, signal.SIGKILL)
        assert "replica 0 died" in doomed.read().decode().split("\n\n")[-3]
        assert (
            http.post("/v1/completions", json=BODY | {"prompt": prompts[0]}).headers["x-replica"]
            == "1"
        )
        assert (http.get("/health").status_code, gauge(http, "num_requests_running")[-1]) == (
            200,
            1,
        )
        assert spared.status_code == 200
        assert http.get("/admin/slo").json()["replicas_down"] == 1
    eventually(lambda: gauge(http, "replicas_down") == [0])
    assert gauge(http, "rollout_share") == [0.75, 0.75]
    assert http.get("/admin/chain?replica=0").json()["active"].items() >= PIN.items()
    assert (
        http.post("/v1/completions", json=BODY | {"prompt": prompts[0]}).headers["x-replica"] == "0"
    )

"""The files in docker/, with the real programs that read them. No image is built."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import typer

from specrouter import SpecRouter
from specrouter.cli.app import app
from specrouter.models.pool_file import choose_pool
from specrouter.server.access import Access
from specrouter.server.app import create_app
from tests.live import eventually, free_port, program, serve_app

DOCKER = Path(__file__).parents[2] / "docker"
SECRETS = {"SPECROUTER_API_KEY": "user", "SPECROUTER_ADMIN_KEY": "boss", "GRAFANA_PASSWORD": "pass"}


def compose(files, secrets):
    options = [part for name in files for part in ("-f", DOCKER / name)]
    command = [
        program("docker-compose"),
        "--env-file",
        os.devnull,
        *options,
        "config",
        "--format",
        "json",
    ]
    return subprocess.run(
        command, env={"PATH": os.environ["PATH"], **secrets}, capture_output=True, text=True
    )


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_accepts_the_files_and_they_agree_with_one_another(files):
    done = compose(files, SECRETS)
    assert done.returncode == 0, done.stderr
    config = json.loads(done.stdout)
    services, server = config["services"], config["services"]["server"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {
        "127.0.0.1"
    }
    assert f"AS {server['build']['target']}\n" in (DOCKER / "Dockerfile").read_text()
    [secret] = services["prometheus"]["secrets"]
    assert config["secrets"][secret["source"]]["environment"] == "SPECROUTER_API_KEY"
    assert f"/run/secrets/{secret['source']}" in (DOCKER / "prometheus/prometheus.yml").read_text()


def server_with(variables):
    done = compose(["compose.yaml"], SECRETS | variables)
    assert done.returncode == 0, done.stderr
    server = json.loads(done.stdout)["services"]["server"]
    return server, {
        name: value for name, value in server["environment"].items() if value is not None
    }


def test_every_option_of_serve_reaches_the_container_if_it_is_set():
    options = typer.main.get_command(app).commands["serve"].params
    fixed = {None, "SPECROUTER_HOST", "SPECROUTER_PORT", "SPECROUTER_STATE_DIR"}  # By the image.
    given = {option.envvar: "a b" for option in options if option.envvar not in fixed}
    server, environment = server_with(given | {"SPECROUTER_PORT": "8080"})
    assert environment == given | {"SPECROUTER_API_KEY": "user"}
    assert [(port["published"], port["target"]) for port in server["ports"]] == [("8080", 8000)]
    assert server_with({})[1].keys() - SECRETS == {"SPECROUTER_LOG_FORMAT"}


def test_a_local_model_is_found_from_the_containers_working_folder(folder, monkeypatch):
    server, environment = server_with({"MODELS_DIR": str(folder), "SPECROUTER_TARGET": "big"})
    [mount] = [each for each in server["volumes"] if each["target"] == server["working_dir"]]
    assert mount["read_only"]
    monkeypatch.chdir(mount["source"])
    pool = choose_pool(environment.get("SPECROUTER_POOL"), environment["SPECROUTER_TARGET"], ())
    assert Path(pool.target.model, "config.json").is_file()


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    done = compose(
        ["compose.yaml"], {name: value for name, value in SECRETS.items() if name != missing}
    )
    assert done.returncode and missing in done.stderr


def test_every_alert_fires_when_it_should_and_not_before():
    rules = DOCKER / "prometheus/alerts.yml"
    subprocess.run([program("promtool"), "check", "rules", rules], check=True)
    subprocess.run(
        [program("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yml")],
        check=True,
    )


def test_prometheus_scrapes_a_server_and_every_query_finds_data(folder, tmp_path):
    command, port = program("prometheus"), free_port()
    panels = json.loads((DOCKER / "grafana/dashboards/specrouter.json").read_text())["panels"]
    queries = {
        t["expr"].replace("$__rate_interval", "1m") for panel in panels for t in panel["targets"]
    }
    rules = (DOCKER / "prometheus/alerts.yml").read_text()
    queries |= set(re.findall(r"specrouter:\w+(?:\{.*?\})?", rules))
    # As in the container: keys are set, and the bind is not to loopback, so any Host is allowed.
    access = Access("0.0.0.0", ("user",), "boss")
    with (
        SpecRouter(folder / "tiny.toml") as router,
        serve_app(create_app(router, (), access)) as http,
    ):
        http.headers.update({"authorization": "Bearer user", "host": "server:8000"})
        config = (DOCKER / "prometheus/prometheus.yml").read_text()
        for old, new in (
            ("server:8000", http.base_url.netloc.decode()),
            ("/run/secrets/api_key", tmp_path / "key"),
            ("alerts.yml", DOCKER / "prometheus/alerts.yml"),
            ("15s", "1s"),
        ):
            assert old in config
            config = config.replace(old, str(new))
        (tmp_path / "key").write_text("user")
        (tmp_path / "config.yml").write_text(config)
        flags = [
            "--config.file=config.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        router.pin({"chain": ["near", "big"]})

        def all_answered():
            http.post(
                "/v1/completions", json={"prompt": "abc", "ignore_eos": True}
            ).raise_for_status()
            for query in list(queries):
                with suppress(httpx.HTTPError):
                    url = f"http://127.0.0.1:{port}/api/v1/query"
                    reply = httpx.get(
                        url, params={"query": query}, trust_env=False
                    ).raise_for_status()
                    if any(each["value"][1] != "NaN" for each in reply.json()["data"]["result"]):
                        queries.remove(query)
            print("Without data:", queries)
            return not queries

        with subprocess.Popen([command, *flags], cwd=tmp_path) as prometheus:
            try:
                eventually(all_answered, 60)
            finally:
                prometheus.terminate()

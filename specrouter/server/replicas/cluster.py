"""Starts or joins a Ray cluster, and deploys one application for each replica."""

import logging
import os
import secrets
import site
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from specrouter.backends.cards import may_use_gpu
from specrouter.errors import SetupError, first_line
from specrouter.models import machine
from specrouter.server.replicas.replica import Recipe, Replica

log = logging.getLogger(__name__)

_SETTLE_S = 1  # For Ray to count resources as free again.


@contextmanager
def private_ray() -> Iterator[None]:
    """The environment for starting a head node that talks to nobody else.

    It listens on loopback, and asks for a token that only this server's processes have.

    Even with usage reporting off, a head asks the clouds' metadata services where it runs, unless
    its home holds a cluster's description. So it gets a home with an empty one.
    """
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="specrouter-ray-") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            PYTHONUSERBASE=site.getuserbase(),
            SPECROUTER_HOME=str(Path.home()),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system: keep to loopback.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
        )
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def deployed(recipe: Recipe, count: int, address: str | None, port: int) -> Iterator[list[Any]]:
    """A handle for each replica. Ray Serve starts a replica again when it dies."""
    with ExitStack() as stack:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # The replicas' log lines are to arrive as they were written.
        os.environ.update(RAY_DEDUP_LOGS="0", RAY_DISABLE_WORKER_LOG_PREFIX="1")
        if not address:
            stack.enter_context(private_ray())
        try:
            import ray
            from ray import serve
        except ImportError as error:
            raise SetupError(
                "--replicas needs Ray; install SpecRouter with its `ray` extra, "
                "as `make serve EXTRAS=ray` does"
            ) from error
        private: dict[str, Any] = (
            {}
            if address
            else {
                "num_cpus": max(count * (recipe.options.threads or 1), machine.cores()),
                "include_dashboard": False,
            }
        )
        try:
            ray.init(address or "local", logging_level=logging.ERROR, **private)
        except (ConnectionError, ValueError) as error:
            raise SetupError(f"cannot join Ray at {address}: {first_line(error)}") from error
        stack.callback(ray.shutdown)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)

        quiet = {"log_level": "ERROR", "enable_access_log": False}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        # A server that was killed left its replicas behind, under the same names.
        prefix = f"specrouter-{socket.gethostname()}-{port}-"
        for name in [name for name in serve.status().applications if name.startswith(prefix)]:
            serve.delete(name)
            time.sleep(_SETTLE_S)

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        threads, on_gpus = recipe.options.threads, may_use_gpu(recipe.pool, recipe.options.backend)
        resources = share_out(nodes, ray.available_resources(), count, threads, on_gpus)
        recipe = replace(recipe, options=replace(recipe.options, threads=resources["num_cpus"]))
        log.info("Starting %d replicas, each with %s", count, resources)
        deployment = serve.deployment(
            Replica,
            ray_actor_options=resources,
            # Ray's default is 5. The engine's own queue is the limit, and answers 429.
            max_ongoing_requests=2 * (recipe.options.max_running + recipe.options.max_queue) + 64,
            health_check_period_s=2,
            graceful_shutdown_timeout_s=5,
            logging_config=quiet,
        )
        names = [f"{prefix}{index}" for index in range(count)]
        for name in names:
            stack.callback(serve.delete, name)
        try:
            handles = serve.run_many(
                [
                    serve.RunTarget(deployment.bind(recipe), name, route_prefix=None)
                    for name in names
                ]
            )
        except RuntimeError as error:
            raise SetupError(
                f"a replica could not start: {str(error).strip().splitlines()[-1]}"
            ) from error
        yield handles


def share_out(
    nodes: list[dict[str, float]],
    free: dict[str, float],
    count: int,
    threads: int | None,
    on_gpus: bool,
) -> dict[str, int]:
    """Equal parts of what is free, each within one node.

    A pool plans for nearly all of a GPU's memory, so no two replicas may share one.
    """

    def most(resource: str) -> int:
        sizes = [int(node.get(resource, 0)) for node in nodes]
        fitting = (
            each
            for each in range(int(free.get(resource, 0)) // count, 0, -1)
            if sum(s // each for s in sizes) >= count
        )
        return next(fitting, 0)

    if most("CPU") < (threads or 1):
        raise SetupError(
            f"the cluster has too few free CPUs for {count} replicas; lower --replicas or --threads"
        )
    if on_gpus and not most("GPU") and any(node.get("GPU") for node in nodes):
        raise SetupError(
            f"each of the {count} replicas needs a GPU of its own, and the cluster has "
            f"{int(free.get('GPU', 0))} free; lower --replicas, or use --backend native"
        )
    return {"num_cpus": threads or most("CPU"), "num_gpus": most("GPU") if on_gpus else 0}

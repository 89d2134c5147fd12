"""`specrouter serve`"""

import json
import logging
import math
import os
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from specrouter.catalogue.catalogue import Catalogue, Limits
from specrouter.cli import flags
from specrouter.cli.flags import option
from specrouter.engine.options import REQUEST_TIMEOUT_S, Options
from specrouter.errors import EngineError, SetupError
from specrouter.files import read_text
from specrouter.intake.sampling import check_defaults
from specrouter.library import SpecRouter
from specrouter.models.pool_file import PoolSpec, choose_pool
from specrouter.models.sources.known import task_named
from specrouter.monitoring.logs import configure_logs

log = logging.getLogger(__name__)


def serve(
    command: typer.Context,
    pool: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"{flags.POOL_HELP} Several are loaded on demand.",
            envvar="SPECROUTER_POOL",
            show_envvar=False,
        ),
    ] = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    quantization: flags.Quantization = None,
    models_dir: Annotated[
        Path | None,
        option("--models-dir", "Also serve every model in this folder, or in Ollama's store."),
    ] = None,
    max_loaded: Annotated[
        int | None,
        option("--max-loaded", "The most pools in memory. By default, all that fit.", min=1),
    ] = None,
    keep_alive: Annotated[
        float | None,
        option("--keep-alive", "Unload a model after this many idle seconds. By default, never."),
    ] = None,
    host: Annotated[str, option("--host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("--port", "The port to listen on.", min=0, max=65535)] = 8000,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    hub_kernels: flags.HubKernels = False,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            "--api-key",
            help="A key that clients must send. Repeatable, or one in SPECROUTER_API_KEY.",
        ),
    ] = None,
    admin_key: Annotated[str | None, option("--admin-key", "The key for /admin.")] = None,
    served_model_name: Annotated[
        list[str] | None,
        option("--served-model-name", "Another name, or a pattern such as 'claude-*'. Repeatable."),
    ] = None,
    max_model_len: flags.MaxModelLen = None,
    kv_memory: flags.KvMemory = None,
    kv_dtype: flags.KvDtype = "auto",
    max_running: Annotated[
        int, option("--max-running", "The most requests that run at once.")
    ] = Options.max_running,
    max_queue: Annotated[
        int, option("--max-queue", "The most requests that wait. More get a 429.")
    ] = Options.max_queue,
    chat_template: Annotated[
        Path | None, option("--chat-template", "A Jinja file, in place of the model's template.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, option("--allow-origin", "A web origin that may call. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option("--allow-host", "A name besides localhost to answer to on loopback. Repeatable."),
    ] = None,
    root_path: Annotated[
        str, option("--root-path", "The path under which a proxy offers the server, such as /llm.")
    ] = "",
    generation_config: Annotated[
        str,
        option(
            "--generation-config", "auto takes sampling defaults from the model; none does not."
        ),
    ] = Options.generation_config,
    override_generation_config: Annotated[
        str | None,
        option("--override-generation-config", 'Sampling defaults, such as {"temperature": 0.6}.'),
    ] = None,
    request_timeout: Annotated[
        float, option("--request-timeout", "Seconds that a request may take.", min=0.001, max=1e7)
    ] = REQUEST_TIMEOUT_S,
    drain_timeout: Annotated[
        float, option("--drain-timeout", "Seconds to finish requests on SIGTERM.", min=0, max=1e7)
    ] = 25,
    step_timeout: Annotated[
        float, option("--step-timeout", "Seconds after which a step is hung, and the server exits.")
    ] = Options.step_timeout,
    prefix_cache: Annotated[
        bool, option("--prefix-cache/--no-prefix-cache", "Reuse the KV of known prefixes.")
    ] = True,
    disk_cache: Annotated[
        str | None,
        option("--disk-cache", "Keep known prefixes in the state folder, up to a size like 10GB."),
    ] = None,
    length_policy: Annotated[
        str, option("--length-policy", "confidence, fixed or dsde.")
    ] = Options.length_policy,
    state_dir: flags.StateDir = None,
    profile: Annotated[Path | None, option("--profile", "A profile to start from.")] = None,
    replicas: Annotated[
        int | None, option("--replicas", "Run this many whole pools on Ray Serve.", min=1)
    ] = None,
    ray_address: Annotated[
        str | None,
        option("--ray-address", "A Ray cluster for the replicas. By default, a new one."),
    ] = None,
    log_format: Annotated[str, option("--log-format", "text or json.")] = "text",
    log_steps: Annotated[bool, option("--log-steps", "Log a line for every step.")] = False,
) -> None:
    """Serve one model or several, behind the APIs of OpenAI, Anthropic and Ollama."""
    from specrouter.catalogue.listing import listed
    from specrouter.monitoring.settings import save_changes, starting_settings
    from specrouter.server.access import Access
    from specrouter.server.app import app_of, catalogue_of
    from specrouter.server.engines import OneEngine
    from specrouter.server.loading import on_demand
    from specrouter.server.running import Server, favour_the_engine

    configure_logs(log_format, log_steps)
    if not api_key and "SPECROUTER_API_KEY" in os.environ:  # typer would split it at its spaces.
        api_key = [os.environ["SPECROUTER_API_KEY"]]
    if pool and not flags.is_typed(command, "pool"):
        pool = [os.environ["SPECROUTER_POOL"]]
    named: Sequence[str | None] = pool or ([] if models_dir and not target else [None])
    replicated = bool((replicas or 1) > 1 or ray_address)
    if models_dir or named[1:]:
        _refuse({"--draft": draft, "--quantization": quantization}, "write it in a pool file")
        alone = {"--profile": profile, "--chat-template": chat_template, "--replicas": replicated}
        _refuse(alone, "serve that model alone")
    if keep_alive is not None and (replicated or math.isnan(keep_alive)):
        raise SetupError("--keep-alive takes a number of seconds, and does not go with --replicas")
    specs = [choose_pool(each, target, draft or (), quantization) for each in named]
    names = served_model_name or ()
    options = Options(
        threads=threads,
        backend=backend,
        hub_kernels=hub_kernels,
        instruction_set=instruction_set,
        max_model_len=max_model_len,
        kv_memory=flags.optional_size(kv_memory),
        kv_dtype=kv_dtype,
        max_running=max_running,
        max_queue=max_queue,
        step_timeout=step_timeout,
        chat_template=read_text(chat_template) if chat_template else None,
        generation_config=generation_config,
        override_generation_config=_overrides(override_generation_config),
        prefix_cache=prefix_cache,
        disk_cache=flags.optional_size(disk_cache),
        length_policy=length_policy,
        state_dir=state_dir,
        profile=profile,
    )
    check_defaults(options)
    with ExitStack() as stack:
        # The port is taken first, so that a clash shows before minutes of downloading.
        listener = stack.enter_context(_listen(host, port))
        address, port = listener.getsockname()[:2]
        access = Access(
            address,
            tuple(api_key or ()),
            admin_key,
            tuple(allow_origin or ()),
            tuple(allow_host or ()),
            root_path.rstrip("/"),
        )
        failure = Future[EngineError]()
        catalogue: Catalogue[Any]
        if replicated:
            from specrouter.server.replicas.cluster import deployed
            from specrouter.server.replicas.front import create_front
            from specrouter.server.replicas.replica import Recipe

            recipe = Recipe(specs[0], options, names, request_timeout, (log_format, log_steps))
            handles = stack.enter_context(deployed(recipe, replicas or 1, ray_address, port))
            state_file = options.stored("admin", specs[0].name)
            app, catalogue = create_front(handles, recipe, access, state_file)
        else:
            if models_dir or specs[1:] or keep_alive is not None or _is_embedder(specs[0]):
                entries = listed(specs, models_dir, names, options.memo, max_model_len)
                idle_s = math.inf if keep_alive is None or keep_alive < 0 else keep_alive
                limits = Limits(max_loaded, idle_s, max_running + max_queue)
                catalogue = on_demand(entries, options, limits, failure)
                stack.callback(catalogue.close)
            else:
                state_file = options.stored("admin", specs[0].name)
                router = stack.enter_context(SpecRouter(specs[0], **vars(options)))
                save, failure = partial(save_changes, state_file), router.engine.failure
                catalogue = catalogue_of(
                    OneEngine(router, starting_settings(state_file), save), names
                )
            app = app_of(catalogue, access, request_timeout)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        served = ", ".join(e.name if catalogue.entries[1:] else e.root for e in catalogue.entries)
        log.info("Serving %s at %s/v1, with a live page at %s/dashboard", served, url, url)
        favour_the_engine()
        server = Server(app, drain_timeout, catalogue.stop)
        failure.add_done_callback(server.leave)
        server.serve_on(listener)
        if failure.done():
            log.error("Error: %s", failure.result())
            os._exit(1)  # An orderly exit could wait for ever on a hung thread or device.
        if catalogue.is_loading:  # Python would end under the thread that is loading.
            catalogue.close()
            os._exit(0)


def _refuse(given: dict[str, Any], remedy: str) -> None:
    for flag in (flag for flag, value in given.items() if value):
        raise SetupError(f"{flag} is for one model, and there are several; {remedy}")


def _is_embedder(spec: PoolSpec) -> bool:
    return task_named(spec.target.model) != "generate"


def _overrides(text: str | None) -> dict[str, float]:
    with suppress(ValueError):
        if isinstance(given := json.loads(text or "{}"), dict):
            return given
    raise SetupError('--override-generation-config must be JSON, such as {"temperature": 0.6}')


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise SetupError(
            f"cannot listen on {host} port {port}: {cause}; choose another --port or --host"
        ) from error
    # Connections inherit this, so that a streamed token is never held for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

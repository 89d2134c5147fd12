"""`specrouter serve`"""

import logging
import os
import socket
from pathlib import Path
from typing import Annotated

from specrouter.cli import flags
from specrouter.cli.flags import option
from specrouter.engine.options import Options
from specrouter.engine.router import SpecRouter
from specrouter.errors import SetupError
from specrouter.files import read_text

log = logging.getLogger(__name__)


def serve(
    pool: flags.Pool = None,
    target: flags.Target = None,
    draft: flags.Drafts = None,
    host: Annotated[str, option("--host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("--port", "The port to listen on.", min=0, max=65535)] = 8000,
    threads: flags.Threads = None,
    backend: flags.Backend = "auto",
    instruction_set: flags.InstructionSet = None,
    api_key: Annotated[
        list[str] | None, option("--api-key", "A key that clients must send. Repeatable.")
    ] = None,
    admin_key: Annotated[str | None, option("--admin-key", "The key for /admin.")] = None,
    served_model_name: Annotated[
        list[str] | None, option("--served-model-name", "Another name for the model. Repeatable.")
    ] = None,
    max_model_len: Annotated[
        int | None, option("--max-model-len", "The most tokens in a prompt and its answer.")
    ] = None,
    kv_memory: Annotated[
        str | None, option("--kv-memory", "Memory for all KV caches, such as 4GiB.")
    ] = None,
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
    request_timeout: Annotated[
        float, option("--request-timeout", "Seconds that a request may take.", min=0.001, max=1e7)
    ] = 3600,
    drain_timeout: Annotated[
        float, option("--drain-timeout", "Seconds to finish requests on SIGTERM.", min=0, max=1e7)
    ] = 25,
    step_timeout: Annotated[
        float, option("--step-timeout", "Seconds after which a step is hung, and the server exits.")
    ] = Options.step_timeout,
    prefix_cache: Annotated[
        bool, option("--prefix-cache/--no-prefix-cache", "Reuse the KV of known prefixes.")
    ] = True,
    length_policy: Annotated[
        str, option("--length-policy", "confidence, fixed or dsde.")
    ] = Options.length_policy,
    state_dir: flags.StateDir = None,
    profile: Annotated[Path | None, option("--profile", "A profile to start from.")] = None,
) -> None:
    """Serve a pool behind an OpenAI-compatible API."""
    from specrouter.server.access import Access
    from specrouter.server.app import create_app
    from specrouter.server.running import Server

    # The port is taken first, so that a clash shows before minutes of downloading.
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        access = Access(address, tuple(api_key or ()), admin_key, tuple(allow_origin or ()))
        with SpecRouter(
            pool,
            target=target,
            drafts=draft or (),
            threads=threads,
            backend=backend,
            instruction_set=instruction_set,
            max_model_len=max_model_len,
            kv_memory=flags.parse_size(kv_memory) if kv_memory else None,
            max_running=max_running,
            max_queue=max_queue,
            step_timeout=step_timeout,
            chat_template=chat_template and read_text(chat_template),
            prefix_cache=prefix_cache,
            length_policy=length_policy,
            state_dir=state_dir,
            profile=profile,
        ) as router:
            app = create_app(router, served_model_name or (), access, request_timeout)
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            log.info("Serving %s at %s", router.pool.spec.target.model, url)
            server, failure = Server(app, drain_timeout, router.engine.stop), router.engine.failure
            failure.add_done_callback(server.leave)
            server.serve_on(listener)
            if failure.done():
                log.error("Error: %s", failure.result())
                os._exit(1)  # An orderly exit could wait for ever on a hung thread or device.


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

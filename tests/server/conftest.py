import socket
import threading
from contextlib import contextmanager

import httpx
import openai
import pytest
import uvicorn

from specrouter import SpecRouter
from specrouter.engine.scheduler import Scheduler
from specrouter.server.app import create_app


@pytest.fixture(scope="package")
def router(folder):
    with SpecRouter(folder / "tiny.toml") as router:
        yield router


@pytest.fixture(scope="package")
def serving(router):
    @contextmanager
    def serve(access=None, router=router, **options):
        server = uvicorn.Server(
            uvicorn.Config(create_app(router, ["alias"], access, **options), log_level="error")
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                    yield http
            finally:
                server.should_exit = True
                thread.join()

    return serve


@pytest.fixture(scope="package")
def http(serving):
    with serving() as http:
        yield http


@pytest.fixture(scope="package")
def client(http):
    with openai.OpenAI(
        base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0
    ) as client:
        yield client


@pytest.fixture
def held(monkeypatch):
    """Lets the engine make one token for a request, and no more until `held` is set."""
    release, run_round = threading.Event(), Scheduler.run_round

    def slowly(scheduler):
        if any(generation.produced for generation in scheduler.queue.running):
            release.wait(0.01)
            if not release.is_set():
                return
        run_round(scheduler)

    monkeypatch.setattr(Scheduler, "run_round", slowly)
    yield release
    release.set()

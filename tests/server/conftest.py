import threading

import openai
import pytest

from specrouter import SpecRouter
from specrouter.engine.scheduler import Scheduler
from specrouter.server.app import create_app
from tests.live import serve_app


@pytest.fixture(scope="package")
def router(folder):
    with SpecRouter(folder / "tiny.toml") as router:
        yield router


@pytest.fixture(scope="package")
def serving(router):
    def serve(access=None, router=router, **options):
        return serve_app(create_app(router, ["alias"], access, **options))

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
                return False
        return run_round(scheduler)

    monkeypatch.setattr(Scheduler, "run_round", slowly)
    yield release
    release.set()

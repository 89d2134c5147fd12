import threading
from types import SimpleNamespace

import anthropic
import openai
import pytest

from specrouter import SpecRouter
from specrouter.engine.scheduler import Scheduler
from specrouter.server.app import create_app
from tests import tiny
from tests.chat.published import template, words_for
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


@pytest.fixture(scope="package")
def chatty(serving, tmp_path_factory):
    """A server whose model has Qwen 3's template, with special tokens for markers and for filling
    in the middle, and has sampling defaults of its own."""
    folder, words = tmp_path_factory.mktemp("chatty"), words_for(template("qwen3"), "special")
    words.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    big = tiny.model(vocab_size=len(words), max_position_embeddings=2048)
    big.generation_config.update(do_sample=True, temperature=0.6, top_k=1)
    tiny.save(big, folder / "big", words)
    tiny.save(tiny.blurred(big, 0.03, 1), folder / "near", words)
    with (
        SpecRouter(target=folder / "big", drafts=[folder / "near"], threads=1) as router,
        serving(router=router) as http,
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="k", max_retries=0) as one,
        anthropic.Anthropic(base_url=str(http.base_url), api_key="k", max_retries=0) as other,
    ):
        yield SimpleNamespace(router=router, http=http, openai=one, anthropic=other)

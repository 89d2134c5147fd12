"""Models named by repository, against a hub on loopback."""

import hashlib
import logging
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, Response
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import _http
from transformers import AutoModelForCausalLM, AutoTokenizer

from specrouter import SetupError
from specrouter.models import machine
from tests import ggufs, tiny
from tests.live import serve_app

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.folder` as the repository o/r, and lists what was fetched in `hub.sent`."""
    app, folder = FastAPI(), tmp_path / "served"
    (folder / "F32").mkdir(parents=True)

    def listing():
        return {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}

    @app.get("/api/models/o/r/tree/{revision}")
    def tree():
        entries = listing().items()
        return [
            {"type": "file", "path": n, "size": p.stat().st_size, "oid": "b" * 40}
            for n, p in entries
        ]

    @app.get("/api/models/o/r/tree/{revision}/{folder}")
    def missing():
        return Response(status_code=404, headers={"x-error-code": "EntryNotFound"})

    @app.get("/api/models/o/r{rest:path}")
    def info():
        files = [{"rfilename": n, "size": p.stat().st_size} for n, p in listing().items()]
        return {"id": "o/r", "sha": COMMIT, "siblings": files}

    @app.api_route("/o/r/resolve/{revision}/{name:path}", methods=["GET", "HEAD"])
    def file(name: str, request: Request):
        if name not in listing():
            return Response(status_code=404, headers={"x-error-code": "EntryNotFound"})
        data = (folder / name).read_bytes()
        stack.sent += [name] * (request.method == "GET")
        return Response(
            data, headers={"x-repo-commit": COMMIT, "etag": hashlib.sha1(data).hexdigest()}
        )

    with ExitStack() as stack:
        stack.folder, stack.sent = folder, []
        url = str(stack.enter_context(serve_app(app)).base_url).rstrip("/")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        # Its client would wait 23 s between its tries for each file that it cannot reach.
        monkeypatch.setattr(
            _http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        yield stack


def test_only_the_named_type_is_downloaded_and_it_then_opens_offline(hub):
    ggufs.write(hub.folder / "r.F16.gguf", tiny.model(), lambda _: "F16")
    ggufs.write(hub.folder / "F32" / "r-F32.gguf", tiny.model(), split_max_tensors=20)
    for name in ("r.BF16.gguf", "mmproj-F16.gguf", "r-UD.F16.gguf"):
        (hub.folder / name).write_text("unwanted")
    assert tiny.pool_of("o/r:f16").source.types == ["F16"]
    assert hub.sent == ["r.F16.gguf"]
    assert tiny.pool_of("o/r@main:F32").source.types == ["F32"]
    assert hub.sent[1:] == [f"F32/r-F32-0000{i}-of-00002.gguf" for i in (1, 2)]
    with pytest.raises(SetupError, match="o/r has no file of type Q4_K_M; it has BF16, F16, F32"):
        tiny.pool_of("o/r:Q4_K_M")
    with pytest.raises(SetupError, match=r"F32\. Name one, as in o/r:BF16"):
        tiny.pool_of("o/r")
    hub.close()
    assert tiny.pool_of("o/r:F16").source.types == ["F16"]


@pytest.mark.parametrize("name", ["o/r", "hf.co/o/r", "https://huggingface.co/o/r:latest"])
def test_a_repository_with_no_type_gives_its_q4_k_m_and_says_so(hub, caplog, name):
    tiny.model().config.save_pretrained(hub.folder)
    ggufs.write(hub.folder / "r-Q4_K_M.gguf", tiny.model())
    for other in ("r-Q2_K.gguf", "mtp-r-Q4_K_M.gguf", "r-Q8_0.gguf"):
        (hub.folder / other).write_text("unwanted")
    with caplog.at_level(logging.INFO, "specrouter"):
        assert tiny.pool_of(name).target.startswith("r")
    assert hub.sent == ["r-Q4_K_M.gguf"]
    assert caplog.text.count("taken to mean r-Q4_K_M.gguf") == 1
    hub.close()
    assert tiny.pool_of(name).promise == "bitwise"


@pytest.mark.parametrize("sidecar", ["mtp-r", "dflash-r", "eagle3-r", "r-MTP", "mmproj-r"])
def test_a_sidecar_is_never_taken_for_the_model(hub, sidecar):
    for name in ("r-Q8_0.gguf", "r-BF16.gguf", "r-imatrix.gguf", f"{sidecar}-Q4_0.gguf"):
        (hub.folder / name).write_text("unwanted")
    with pytest.raises(SetupError, match=r"has no file of type Q4_0; it has BF16, Q8_0\."):
        tiny.pool_of("hf.co/o/r:Q4_0")


def test_safetensors_open_beside_an_index_that_is_stale(hub):
    tiny.save(tiny.model(), hub.folder)
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    assert tiny.pool_of("hf.co/o/r").target == "r"


@pytest.mark.parametrize("name", ["o/r", "o/r:F32"])
def test_a_pool_that_cannot_fit_is_refused_before_its_weights_come(hub, monkeypatch, name):
    ggufs.write(hub.folder / "r-F32.gguf", tiny.model())
    tiny.save(tiny.model(), hub.folder)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "free_memory", lambda: 10**5)
        patch.setattr(machine, "accelerators", dict)
        with pytest.raises(SetupError, match=r"not enough memory.*No weights were downloaded"):
            tiny.pool_of(name)
    assert not [sent for sent in hub.sent if sent.endswith((".gguf", ".safetensors"))]
    assert tiny.pool_of(name).promise == "bitwise"


@pytest.mark.parametrize("cut_off", ["by the network", "by HF_HUB_OFFLINE"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_cache_that_transformers_filled_starts_offline(hub, monkeypatch, cut_off, listed):
    tiny.save(tiny.model(), hub.folder, max_shard_size="200KB")
    (hub.folder / "results.json").write_text("{}")
    AutoModelForCausalLM.from_pretrained("o/r")
    AutoTokenizer.from_pretrained("o/r")
    if listed:  # The cache then knows of the files that it lacks.
        snapshot_download("o/r", allow_patterns="config.json")
    assert "results.json" not in hub.sent
    hub.close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cut_off != "by the network")
    assert tiny.pool_of("o/r").promise == "bitwise"

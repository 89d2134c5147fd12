"""What a server offers, and under which names."""

import json
import shutil

import pytest

from specrouter.catalogue.entry import find
from specrouter.catalogue.listing import listed
from specrouter.errors import RequestError, SetupError
from specrouter.memo import Memo
from specrouter.models.pool_file import choose_pool
from tests import ggufs, tiny
from tests.catalogue.serving import serving
from tests.live import serve_process


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return ggufs.write(tmp_path_factory.mktemp("file") / "m.gguf", tiny.model())


@pytest.fixture
def shelf(tmp_path, file, folder):
    """Each kind of thing that lies in people's folders of models."""
    (tmp_path / "owner" / "repository").mkdir(parents=True)
    for name in ("Chat-Q4_K_M.gguf", "owner/repository/coder.GGUF", "mmproj-F16.gguf", ".x.gguf"):
        shutil.copy(file, tmp_path / name)
    shutil.copytree(folder / "big", tmp_path / "checkpoint")
    (tmp_path / "mine.toml").write_text(f'target.model = "{folder}/near"')
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:2000])
    (tmp_path / "settings.toml").write_text("colour = 1")
    (tmp_path / "notes.txt").write_text("Hello")
    ggufs.write(tmp_path / "bert.gguf", tiny.model(), metadata={"general.architecture": "bert"})
    return tmp_path


def names(*models, folder=None):
    specs = [choose_pool(model, None, ()) for model in models]
    return [entry.name for entry in listed(specs, folder, (), Memo())]


def test_a_folder_gives_its_models_and_the_log_says_what_is_left_out(shelf, caplog):
    assert names(folder=shelf) == ["mine", "Chat-Q4_K_M", "checkpoint", "coder"]
    assert [record.args[0] for record in caplog.records] == [
        "settings.toml",
        "bert.gguf",
        "cut.gguf",
    ]
    assert "give its hub id or its folder" in caplog.text


def test_a_named_model_comes_first_and_once(shelf):
    assert names(shelf / "checkpoint", folder=shelf) == [
        "checkpoint",
        "mine",
        "Chat-Q4_K_M",
        "coder",
    ]


def test_a_fault_in_what_was_named_stops_the_start(shelf, file):
    with pytest.raises(SetupError, match="cut short"):
        names(file, shelf / "cut.gguf")
    with pytest.raises(SetupError, match="both named m;"):
        names(file, shutil.copy(file, shelf))
    with pytest.raises(SetupError, match="not a folder"):
        names(folder=file)
    (shelf / "empty").mkdir()
    with pytest.raises(SetupError, match="has no GGUF file"):
        names(folder=shelf / "empty")


def test_ollamas_store_keeps_its_names(tmp_path, file):
    store = tmp_path / "models"
    (store / "blobs").mkdir(parents=True)
    shutil.copy(file, store / "blobs" / f"sha256-{'a' * 64}")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}"}
    places = ("library/llama3/latest", "me/llama3/latest")
    for place in (*(f"registry.ollama.ai/{each}" for each in places), "hf.co/Owner/Repo/Q4_K_M"):
        (manifest := store / "manifests" / place).parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": [layer]}))
    assert (
        names(folder=tmp_path)
        == names(folder=store)
        == ["hf.co/Owner/Repo:Q4_K_M", "llama3:latest", "me/llama3:latest"]
    )
    with serving(folder=store) as server:
        for name in ("llama3", "llama3:latest", "hf.co/owner/repo:q4_k_m"):
            body = {"model": name, "prompt": "a", "max_tokens": 1}
            assert server.http.post("/v1/completions", json=body).json()["model"] == name
        assert server.loaded()["llama3:latest"].router.pool.target == "llama3-latest"


def test_a_pool_file_stands_for_the_model_of_its_name(tmp_path, file, folder):
    shutil.copy(file, tmp_path / "chat.gguf")
    text = f'target.model = "chat.gguf"\ndrafters = [{{model = "{folder}/far"}}]'
    (tmp_path / "chat.toml").write_text(text)
    [entry] = listed([], tmp_path, (), Memo())
    assert [drafter.name for drafter in entry.spec.drafters] == ["far"]


def test_links_and_the_hubs_cache_keep_their_names(tmp_path, file, folder):
    for repository in ("models--o--chat", "models--o--small-GGUF"):
        (tmp_path / repository / "refs").mkdir(parents=True)
        (tmp_path / repository / "refs" / "main").write_text("abc")
    snapshot = shutil.copytree(folder / "big", tmp_path / "models--o--chat/snapshots/abc")
    (inner := tmp_path / "models--o--small-GGUF/snapshots/abc/Q8_0").mkdir(parents=True)
    shutil.copy(file, inner / "home-assistant-Q8_0.gguf")
    shutil.copy(file, inner / "plain.gguf")
    (tmp_path / "my chat").symlink_to(snapshot)
    assert names(folder=tmp_path) == ["o/chat", "home-assistant-Q8_0", "plain", "my chat"]


def test_what_cannot_generate_or_be_named_is_left_out_with_a_warning(
    tmp_path, file, folder, caplog
):
    shutil.copy(file, tmp_path)
    ggufs.write(tmp_path / "embedder.gguf", tiny.model(), metadata={"llama.pooling_type": 3})
    ggufs.write(tmp_path / "lora.gguf", tiny.model(), metadata={"general.type": "adapter"})
    config = shutil.copytree(folder / "big", tmp_path / "encoder") / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "BertForMaskedLM"))
    (tmp_path / "gone.gguf").symlink_to(tmp_path / "nothing")
    shutil.copy(file, tmp_path / "caf\udce9.gguf")
    assert names(folder=tmp_path) == ["m"]
    assert len(caplog.records) == 5


def test_the_list_outlasts_a_deleted_file(tmp_path, file):
    with serving(file, copy := shutil.copy(file, tmp_path / "other.gguf")) as server:
        copy.unlink()
        assert len(server.http.get("/api/tags").json()["models"]) == 2
        assert "no file" in server.http.post("/api/generate", json={"model": "other"}).text


def test_own_names_come_before_the_first_models_patterns(shelf):
    entries = listed([], shelf, ["alias", "c*"], Memo())
    asked = (None, "alias", "claude", "coder", "checkpoint:latest")
    assert [entries.index(find(entries, name)) for name in asked] == [0, 0, 0, 3, 2]


def test_a_request_names_only_what_is_listed(shelf, file):
    entries = listed([], shelf, (), Memo())
    for name in (str(file), "../m.gguf", "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2", "cut"):
        with pytest.raises(RequestError, match="use mine or Chat-Q4_K_M or checkpoint or coder"):
            find(entries, name)


def test_a_hub_id_is_downloaded_at_the_start_and_not_when_it_is_asked_for(folder, monkeypatch):
    import huggingface_hub

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with serving(folder / "big", name) as server:
        for function in ("snapshot_download", "hf_hub_download", "HfApi", "get_hf_file_metadata"):
            monkeypatch.setattr(huggingface_hub, function, lambda *_, **__: pytest.fail("asked"))
        for asked in (name, "SmolLM2-135M-Instruct"):
            body = {"model": asked, "prompt": "The capital of France is", "temperature": 0}
            reply = server.http.post("/v1/completions", json=body | {"max_tokens": 1}).json()
            assert reply["choices"][0]["text"] == " Paris"


def test_the_command_serves_several(shelf, file):
    arguments = file, "--models-dir", shelf, "--max-loaded", "1", "-c", "100000", "-t", "1"
    with serve_process(*map(str, arguments)) as (process, http):
        cards = http.get("/v1/models").json()["data"]
        assert [card["id"] for card in cards] == ["m", "mine", "Chat-Q4_K_M", "checkpoint", "coder"]
        assert {card["max_model_len"] for card in cards} == {
            tiny.model().config.max_position_embeddings
        }
        assert http.get("/api/ps").json() == {"models": []}
        for name in (None, "coder"):
            http.post("/v1/completions", json={"model": name, "prompt": "a"}).raise_for_status()
            assert [each["name"] for each in http.get("/api/ps").json()["models"]] == [name or "m"]
    assert process.returncode == 0

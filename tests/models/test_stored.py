"""Models where other programs keep them, and what is said of files that are broken or change."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from specrouter import SetupError, SpecRouter
from specrouter.models.pool_file import choose_pool
from tests import ggufs, tiny

SPAN = tiny.span(list(range(2, 22)), 0, 20, [0, 1])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return ggufs.write(tmp_path_factory.mktemp("stored") / "m-F32.gguf", tiny.model())


@pytest.mark.parametrize("beside", ["mmproj-F16.gguf", "mtp-m.gguf", "._m.gguf", "config.json"])
def test_a_folder_with_one_model_is_that_model(original, tmp_path, beside):
    shutil.copy(original, tmp_path)
    (tmp_path / beside).write_text("unwanted")
    pool = tiny.pool_of(tmp_path)
    assert (pool.target, pool.source.files) == (tmp_path.name, {tmp_path / original.name})


def test_a_folder_with_several_models_lists_them(original, tmp_path):
    (tmp_path / "F16").mkdir()
    ggufs.write(tmp_path / "F16" / "m.gguf", tiny.model(), split_max_tensors=20)
    assert len(tiny.pool_of(tmp_path).source.files) == 2
    shutil.copy(original, tmp_path)
    with pytest.raises(SetupError, match=r"one of F16/m-00001-of-00002\.gguf, m-F32\.gguf$"):
        tiny.pool_of(tmp_path)


def test_lm_studios_folder_of_owners_is_searched(original, tmp_path):
    (folder := tmp_path / "owner" / "m-GGUF").mkdir(parents=True)
    shutil.copy(original, folder)
    assert tiny.pool_of(tmp_path).source.files == {folder / original.name}


@pytest.fixture
def pull(original, tmp_path, monkeypatch):
    """Stores a model as Ollama does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    shutil.copy(original, tmp_path / "blobs" / f"sha256-{'a' * 64}")

    def store(place, **digests):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit * 64}"}
            for kind, digit in ({"license": "b", "model": "a"} | digests).items()
        ]
        (manifest := tmp_path / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))

    return store


@pytest.mark.parametrize(
    ("name", "place", "pool_name"),
    [
        ("qwen3.5:9B", "registry.ollama.ai/library/qwen3.5/9b", "qwen3.5-9B"),
        ("owner/m:latest", "registry.ollama.ai/owner/m/latest", "m-latest"),
        ("hf.co/o/r:Q4_K_M", "hf.co/o/r/Q4_K_M", "r-Q4_K_M"),
    ],
)
def test_a_model_is_found_in_ollamas_store(pull, name, place, pool_name):
    pull(place)
    assert choose_pool(name, None, ()).name == pool_name
    assert [file.name for file in tiny.pool_of(name).source.files] == [f"sha256-{'a' * 64}"]


@pytest.mark.parametrize(
    ("name", "digests", "message"),
    [
        ("m:2b", {}, "which has m:1b; run `ollama pull m:2b`"),
        ("m:1b", {"adapter": "c"}, "has a LoRA adapter"),
        ("m:1b", {"model": "c"}, "lacks its file"),
        ("m:1b", {"model": "/"}, "keeps no GGUF file"),
    ],
)
def test_what_ollamas_store_cannot_give_is_explained(pull, name, digests, message):
    pull("registry.ollama.ai/library/m/1b", **digests)
    with pytest.raises(SetupError, match=message):
        tiny.pool_of(name)


@pytest.mark.parametrize("gap", [(0.1, 1), (0.9, 1), (0.3, 0.6), (0.998, 1)])
@pytest.mark.parametrize("file", ["model.safetensors", "m.gguf"])
def test_a_preallocated_download_is_called_unfinished(original, tmp_path, file, gap):
    shutil.copy(original, tiny.save(tiny.model(), tmp_path) / "m.gguf")
    data = np.memmap(tmp_path / file, np.uint8)
    start, end = (int(share * len(data)) for share in gap)
    if file == "m.gguf" and gap[0] > 0.99:  # It ends with the output matrix, and not a norm.
        start = int(0.95 * len(data))
    data[start:end] = 0
    with pytest.raises(SetupError, match="a download that is unfinished"):
        tiny.pool_of(tmp_path / file if file == "m.gguf" else tmp_path)


def test_weights_that_are_zero_on_purpose_are_not(tmp_path):
    file = tiny.save(tiny.family("gemma3"), tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name, weight in weights.items():
        if any(part in name for part in ("norm", "1.self_attn.o_proj", "1.mlp.down_proj")):
            weight.zero_()
        weight[-8:] *= "embed" not in name
    save_file(weights, file)
    assert tiny.pool_of(tmp_path).promise == "bitwise"


def test_an_index_counts_only_where_there_is_no_single_file(tmp_path):
    shard = min(tiny.save(tiny.model(), tmp_path, max_shard_size="200KB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(SetupError, match=f"lacks {shard.name}, which its .*index.json lists"):
        tiny.pool_of(tmp_path)
    save_file(tiny.model().state_dict(), tmp_path / "model.safetensors")
    assert tiny.pool_of(tmp_path, backend="torch").source.files == {tmp_path / "model.safetensors"}


@pytest.mark.parametrize(("count", "cause"), [(2**40, "is cut short"), (2**22, "has over")])
def test_a_count_that_cannot_be_is_refused_before_its_values_are_read(tmp_path, count, cause):
    array = struct.pack("<IIQ", 9, 99, count)  # Any value of this type would be another error.
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + array)
        file.truncate(2**23)
    with pytest.raises(SetupError, match=cause):
        tiny.pool_of(tmp_path / "m.gguf")


@pytest.mark.parametrize("file", ["", "m.gguf"])
@pytest.mark.parametrize(
    ("width", "cause"), [(66, r"hidden size \(66\) is not a multiple"), (128, r"should be \[258")]
)
def test_a_bad_width_is_named(tmp_path, file, width, cause):
    config = tiny.save(tiny.model(), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": width}))
    ggufs.write(tmp_path / "m.gguf", tiny.model(), None, {"llama.embedding_length": width})
    with pytest.raises(SetupError, match=cause):
        tiny.pool_of(tmp_path / file)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("file", ["model.safetensors", "m.gguf"])
def test_a_loaded_model_no_longer_depends_on_its_file(original, tmp_path, file, backend):
    shutil.copy(original, tiny.save(tiny.family("gemma4"), tmp_path) / "m.gguf")
    pool = tiny.pool_of(tmp_path / file if file == "m.gguf" else tmp_path, backend=backend)
    before = np.array(pool.models[pool.target].forward([SPAN]))
    np.memmap(tmp_path / file, np.uint8)[:] = 0
    assert np.array_equal(pool.models[pool.target].forward([SPAN]), before)


def test_a_state_folder_that_cannot_be_entered_is_named(original, tmp_path):
    (tmp_path / "state").mkdir(mode=0)
    spec, user = choose_pool(original, None, ()), os.geteuid()
    os.seteuid(user or 65534)  # Root may enter anything.
    try:
        with pytest.raises(SetupError, match=r"cannot enter .*state: Permission denied"):
            SpecRouter(spec, state_dir=tmp_path / "state")
    finally:
        os.seteuid(user)

"""Heads in GGUF files of their own, made by llama.cpp's converter."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from specrouter import SetupError
from specrouter.backends import layout
from specrouter.models.sources.gguf import locating
from tests import heads, llama_cpp, tiny
from tests.backends.logits import PAGES, TOKENS, error
from tests.speculation.exactness import assert_identical

KINDS = {
    "eagle3": heads.eagle3,
    "dflash": heads.dflash,
    "assistant": lambda folder: heads.assistant(folder, "gemma4_moe"),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    source, root = llama_cpp.folder(), tmp_path_factory.mktemp("heads")
    for kind, make in KINDS.items():
        (root / kind).mkdir()
        tiny.tokenizer().save_pretrained(make(root / kind).head)
    config = json.loads((path := root / "eagle3/head/config.json").read_text())
    path.write_text(json.dumps(config | {"architectures": ["LlamaForCausalLMEagle3"]}))
    folders = [*root.glob("*/head"), heads.mtp(root / "mtp").target]
    command = [sys.executable, Path(__file__).with_name("convert.py"), source, *folders]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.fixture(autouse=True)
def unrounded(monkeypatch):
    monkeypatch.setitem(layout._INSTEAD["native"], "auto", "none")  # Rounding would blur drafts.


def drafts(pool):
    [head], span = pool.heads, tiny.span(TOKENS, 0, 40, PAGES)
    pool.models[pool.target].forward([span])
    return pool.models[head].forward([span])[1:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_drafts_as_its_safetensors_do_and_changes_no_token(converted, kind):
    target, head = converted / kind / "target", converted / kind / "head"
    expected = drafts(tiny.pool_of(target, head))
    assert error(drafts(tiny.pool_of(target, head / "apart.gguf")), expected) < 0.005
    pool = tiny.pool_of(target, head / "Q8_0.gguf")
    assert "Q8_0" in pool.models["Q8_0"].placement.source.types
    assert error(drafts(pool), expected, 0.9) < 0.15
    sampling = {"temperature": 2.5, "max_tokens": 30, "seed": 0, "ignore_eos": True}
    assert_identical(pool, [("abc", sampling, {"chain": ["Q8_0", "target"]})], tiny.Bench(pool))


def test_a_model_that_is_named_alone_finds_the_head_beside_it_that_fits(converted, tmp_path):
    folder = converted / "mtp/target"
    shutil.copy(folder / "apart.gguf", tmp_path / "Some-Q8_0.gguf")
    shutil.copy(converted / "assistant/head/apart.gguf", tmp_path / "Some-Q8_0-assistant.gguf")
    shutil.copy(folder / "mtp-apart.gguf", tmp_path / "mtp-Other-Q8_0.gguf")
    assert not tiny.pool_of(tmp_path / "Some-Q8_0.gguf").heads
    shutil.copy(folder / "mtp-apart.gguf", tmp_path / "mtp-Some-BF16.gguf")
    pool = tiny.pool_of(tmp_path / "Some-Q8_0.gguf")
    assert [*pool.heads] == ["mtp-Some-BF16"]
    assert error(drafts(pool), drafts(tiny.pool_of(folder))) < 0.005


def test_a_head_in_the_models_repository_is_named(monkeypatch):
    files = ["M-Q4_K_M.gguf", "mmproj-M.gguf", "MTP/mtp-M-Q8_0.gguf", "dflash-other.gguf"]
    monkeypatch.setattr(locating, "_listing", lambda *_: dict.fromkeys(files, 1))
    assert locating.heads_in_repository("owner/M", Path(files[0])) == [
        "owner/M:MTP/mtp-M-Q8_0.gguf"
    ]


@pytest.mark.parametrize("file", ["eagle3/head/apart.gguf", "mtp/target/mtp-apart.gguf"])
def test_a_head_is_refused_as_a_target_and_for_another_model(converted, file):
    with pytest.raises(SetupError, match="is a head; give it as --draft"):
        tiny.pool_of(converted / file)
    wide = tiny.save(tiny.model(hidden_size=128), converted / "wide")
    with pytest.raises(SetupError, match="does not fit"):
        tiny.pool_of(wide, converted / file)


def test_a_variant_of_dflash_is_refused_by_the_tensor_that_it_adds(converted, tmp_path):
    head = shutil.copytree(converted / "dflash/head", tmp_path / "head")
    tensors = load_file(head / "model.safetensors")
    save_file(
        tensors | {"layers.0.conv.weight": tensors["norm.weight"] + 0}, head / "model.safetensors"
    )
    with pytest.raises(SetupError, match=r"variant of DFlash with 'model\.layers\.0\.conv"):
        tiny.pool_of(converted / "dflash/target", head)

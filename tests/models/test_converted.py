"""Files made by llama.cpp's own converter, whose source is in the folder that LLAMA_CPP names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specrouter.backends import layout
from tests import tiny
from tests.backends.test_native import PAGES, TOKENS, error

# Their files have no place for a window, and the tokenizers of Qwen 2 and 3.5 add a token.
CHANGES = {
    "qwen2": {"use_sliding_window": False, "vocab_size": 260},
    "qwen3_5": {"vocab_size": 260},
    "qwen3_5_moe": {"vocab_size": 260},
    "mistral": {"sliding_window": None},
}


def save_as_published(name, folder):
    tiny.save(tiny.family(name, **CHANGES.get(name, {})), folder)
    config = json.loads((folder / "config.json").read_text())
    if name == "granite4":
        config["layer_types"] = ["attention"] * 3
    if name.startswith("qwen3_5"):  # One more layer, which predicts a further token.
        config["mtp_num_hidden_layers"] = 1
        weights = load_file(folder / "model.safetensors")
        layer = {n.partition("layers.1.")[2]: w for n, w in weights.items() if "layers.1." in n}
        weights |= {f"mtp.layers.0.{n}": weight.clone() for n, weight in layer.items()}
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        weights |= {f"mtp.{norm}.weight": 0.2 * torch.randn(64) for norm in norms}
        weights["mtp.fc.weight"] = 0.15 * torch.randn(64, 128)
        save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    if not os.environ.get("LLAMA_CPP") and not os.environ.get("NEED_PROGRAMS"):
        pytest.skip("LLAMA_CPP does not name llama.cpp's source")
    root = tmp_path_factory.mktemp("converted")
    for name in tiny.NATIVE_FAMILIES:
        save_as_published(name, root / name)
    script = Path(__file__).with_name("convert.py")
    command = [sys.executable, script, os.environ["LLAMA_CPP"], *root.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def logits_of(model, backend, **options):
    pool = tiny.pool_of(model, backend=backend, **options)
    return pool.models[pool.target].forward([tiny.span(TOKENS, 0, 150, PAGES)])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", tiny.NATIVE_FAMILIES)
def test_a_converted_file_gives_the_logits_of_its_safetensors(converted, name, backend):
    expected = logits_of(converted / name, backend)
    for file in ("apart.gguf", "joined.gguf"):
        assert error(logits_of(converted / name / file, backend), expected) < 0.005


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_a_converted_prediction_layer_drafts_as_its_safetensors_do(converted, name, monkeypatch):
    monkeypatch.setitem(layout._INSTEAD["native"], "auto", "none")  # Rounding would blur them.

    def drafts(model):
        pool, span = tiny.pool_of(model), tiny.span(TOKENS, 0, 150, PAGES)
        pool.models[pool.target].forward([span])
        return pool.models["mtp"].forward([span])

    expected = drafts(converted / name)
    for file in ("apart.gguf", "joined.gguf"):
        assert error(drafts(converted / name / file), expected) < 0.005


def test_a_file_with_longrope_takes_its_long_factors_as_its_safetensors_do(converted):
    short = logits_of(converted / "phi4" / "apart.gguf", "native")
    long = logits_of(converted / "phi4" / "apart.gguf", "native", max_model_len=512)
    assert error(long, logits_of(converted / "phi4", "native", max_model_len=512)) < 0.005
    assert error(long, short) > 0.1

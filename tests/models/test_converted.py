"""Files made by llama.cpp's own converter, whose source is in the folder that LLAMA_CPP names."""

import json
import subprocess
import sys
from functools import reduce
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specrouter import SetupError
from specrouter.backends import layout
from tests import ggufs, llama_cpp, tiny
from tests.backends.logits import PAGES, TOKENS, error

# Their files have no place for a window, and the tokenizers of Qwen 2 and 3.5 add a token.
CHANGES = {
    "qwen2": {"use_sliding_window": False, "vocab_size": 260},
    "qwen3_5": {"vocab_size": 260},
    "qwen3_5_moe": {"vocab_size": 260},
    "qwen3_next_moe": {"vocab_size": 260},
    "mistral": {"sliding_window": None},
}


def save_as_published(name, folder):
    tiny.save(tiny.family(name, **CHANGES.get(name, {})), folder)
    config = json.loads((folder / "config.json").read_text())
    if name.startswith("granite4"):
        kinds = config["layer_types"]
        config["layer_types"] = ["mamba" if "linear" in kind else "attention" for kind in kinds]
    if name.startswith(("qwen3_5", "qwen3_next")):  # One more layer predicts a further token.
        config["mtp_num_hidden_layers"] = 1
        weights = load_file(folder / "model.safetensors")
        layer = {n.partition("layers.1.")[2]: w for n, w in weights.items() if "layers.1." in n}
        weights |= {f"mtp.layers.0.{n}": weight.clone() for n, weight in layer.items()}
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        weights |= {f"mtp.{norm}.weight": 0.2 * torch.randn(64) for norm in norms}
        weights["mtp.fc.weight"] = 0.15 * torch.randn(64, 128)
        save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


NVFP4 = {
    "llama3": {"intermediate_size": 128},
    "qwen3_moe": {"moe_intermediate_size": 64, "num_experts_per_tok": 5},  # All, so no ties.
}


def save_as_nvfp4(name, folder, widened):
    """Its layers get random weights in the form that NVIDIA's ModelOpt saves."""
    tiny.save(tiny.family(name, **NVFP4[name]), folder)
    tiny.save(tiny.family(name, **NVFP4[name]), widened)
    stored = load_file(folder / "model.safetensors")
    plain, magnitudes = dict(stored), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        outputs, inputs = stored[key].shape
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
        scales = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
        scale = (1 + torch.rand(())) * 1e-4
        values = torch.cat([magnitudes, -magnitudes])[codes.long()]
        plain[key] = values * scales.float().repeat_interleave(16, 1) * scale
        stored[key] = codes[:, ::2] | codes[:, 1::2] << 4
        stored |= {f"{key}_scale": scales, f"{key}_scale_2": scale}
        stored[key.replace(".weight", ".input_scale")] = torch.tensor(0.01)
    save_file(stored, folder / "model.safetensors")
    save_file(plain, widened / "model.safetensors")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')


def save_as_mxfp4(folder, widened):
    """Its experts get random weights in the form that OpenAI publishes."""
    for each in (folder, widened):
        tiny.save(tiny.family("gpt_oss"), each)
    stored = load_file(folder / "model.safetensors")
    plain = dict(stored)
    for key in [key for key in stored if key.endswith("_proj")]:
        count, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors")
    save_file(plain, widened / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    source, root = llama_cpp.folder(), tmp_path_factory.mktemp("converted")
    for name in tiny.NATIVE_FAMILIES:
        save_as_published(name, root / name)
    for name in NVFP4:
        save_as_nvfp4(name, root / f"{name}_nvfp4", root / f"{name}_nvfp4" / "widened")
    save_as_mxfp4(root / "gpt_oss_mxfp4", root / "gpt_oss_mxfp4" / "widened")
    script = Path(__file__).with_name("convert.py")
    command = [sys.executable, script, source, *root.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def logits_of(model, backend, **options):
    pool = tiny.pool_of(model, backend=backend, **options)
    return pool.models[pool.target].forward([tiny.span(TOKENS, 0, 150, PAGES)])


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "native") for name in tiny.NATIVE_FAMILIES]
    + [(name, "torch") for name in tiny.NATIVE_FAMILIES if name not in tiny.CPU_FAMILIES],
)
def test_a_converted_file_gives_the_logits_of_its_safetensors(converted, name, backend):
    expected = logits_of(converted / name, backend)
    for file in ("apart.gguf", "joined.gguf"):
        assert error(logits_of(converted / name / file, backend), expected) < 0.005


@pytest.mark.parametrize("name", NVFP4)
def test_converted_nvfp4_weights_are_multiplied_by_their_separate_scales(converted, name):
    file, widened = (converted / f"{name}_nvfp4" / each for each in ("apart.gguf", "widened"))
    on_torch = logits_of(file, "torch")
    pool = tiny.pool_of(file, backend="native")
    source, expected = pool.source, tiny.pool_of(widened).source
    assert "NVFP4" in source.types
    for key in expected.tensors:
        np.testing.assert_allclose(source.floats(key), expected.floats(key), rtol=1e-6)
    exact = logits_of(widened, "native")
    for logits in (logits_of(file, "native"), on_torch):  # Both round their inputs.
        assert error(logits, exact) < 0.1


def test_gpt_oss_keeps_its_mxfp4_experts_small_in_both_formats(converted):
    folder = converted / "gpt_oss_mxfp4"
    widened = tiny.pool_of(folder / "widened").source
    for model in (folder, folder / "apart.gguf"):
        pool = tiny.pool_of(model)
        placement, name = pool.models[pool.target].placement, "model.layers.1.mlp.experts.2.up_proj"
        assert (pool.promise, pool.source.tensor(f"{name}.weight").dtype) == ("bitwise", "MXFP4")
        assert placement.held_bytes < 4 * widened.parameters - 3 * widened.expert_parameters
        for key in widened.tensors:
            np.testing.assert_array_equal(pool.source.floats(key), widened.floats(key))
    assert_same_logits(folder, folder / "apart.gguf")
    # transformers unpacks the blocks by itself.
    assert error(logits_of(folder, "torch"), logits_of(folder / "widened", "torch"), 0.5) < 0.1


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next_moe"])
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


SPARE = np.ones((32, 64), np.float32)
NOT_TEXT = dict.fromkeys(("v.blk.0.attn_q.weight", "a.conv.weight", "mm.0.weight"), SPARE)


def assert_same_logits(path, expected):
    assert np.array_equal(logits_of(path, "native"), logits_of(expected, "native"))


@pytest.mark.parametrize("joined", [False, True])
def test_gemma_4_may_keep_what_its_text_never_reads(converted, tmp_path, joined):
    original, unused = converted / "gemma4" / "apart.gguf", dict(NOT_TEXT)
    for block in ("blk.2", "blk.3"):
        unused[f"{block}.attn_k_norm.weight"] = SPARE[0]
        if joined:
            queries = ggufs.tensors_of(original)[f"{block}.attn_q.weight"]
            unused[f"{block}.attn_q.weight"] = None
            unused[f"{block}.attn_qkv.weight"] = np.concatenate([queries, SPARE, SPARE])
        else:
            unused |= {f"{block}.attn_k.weight": SPARE, f"{block}.attn_v.weight": SPARE}
    assert_same_logits(ggufs.rewrite(original, tmp_path / "sha256-1", (), unused), original)
    with pytest.raises(SetupError, match=r"it holds 'blk\.3\.attn_x\.weight'"):
        tiny.pool_of(ggufs.rewrite(original, tmp_path / "m", (), {"blk.3.attn_x.weight": SPARE}))


def test_gemma_4s_experts_may_have_ollamas_names(converted, tmp_path):
    original, tensors = converted / "gemma4_moe" / "apart.gguf", {}
    for name, data in ggufs.tensors_of(original).items():
        if name.endswith("ffn_down_exps.scale"):
            tensors |= {name: None, name.replace("down_exps.", "gate_inp.per_expert_"): data}
    metadata = {"gemma4.attention.head_count_kv": 2, "gemma4.attention.global_head_count_kv": 1}
    assert len(tensors) == 8
    assert_same_logits(ggufs.rewrite(original, tmp_path / "m", metadata, tensors), original)


NO_BASES = {"rope.freq_base": None, "rope.freq_base_swa": None}
LARGE = {"context_length": 131072}


@pytest.mark.parametrize(
    ("ollamas", "converters"),
    [
        ({"attention.layer_norm_rms_epsilon": None}, {}),
        (NO_BASES, {}),
        (
            NO_BASES | {"rope.global.freq_base": 5e4, "rope.local.freq_base": 100.0},
            {"rope.freq_base": 5e4, "rope.freq_base_swa": 100.0},
        ),
        (NO_BASES | LARGE, LARGE | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
        (LARGE, LARGE | {"rope.scaling.type": "none"}),  # Not Ollama's, so it means what it says.
    ],
)
def test_gemma_3_takes_its_own_defaults(converted, tmp_path, ollamas, converters):
    def changed(name, fields):
        metadata = {f"gemma3.{key}": value for key, value in fields.items()}
        return ggufs.rewrite(converted / "gemma3" / "apart.gguf", tmp_path / name, metadata)

    assert_same_logits(changed("ollama", ollamas), changed("converter", converters))


def test_ollamas_gemma_3_may_have_a_token_too_many_and_no_template(converted, tmp_path):
    original = converted / "gemma3" / "apart.gguf"
    words = gguf.GGUFReader(original).fields["tokenizer.ggml.tokens"].contents()
    metadata = {"tokenizer.ggml.tokens": [*words, "<image>"], "tokenizer.chat_template": None}
    assert_same_logits(
        path := ggufs.rewrite(original, tmp_path / "m", metadata, NOT_TEXT), original
    )
    turns = zip(("system", "user", "assistant", "user"), ("S", "A ", "B", "C"), strict=True)
    chat = [{"role": role, "content": text} for role, text in turns]
    assert tiny.pool_of(path).tokenizer.render_chat(chat) == (
        "<s><start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
        "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(("name", "family"), [("qwen3_5", "qwen35"), ("qwen3_5_moe", "qwen35moe")])
def test_ollamas_qwen_3_5(converted, tmp_path, name, family):
    original, tensors = converted / name / "apart.gguf", NOT_TEXT | {"mtp.fc.weight": SPARE}
    for tensor, data in ggufs.tensors_of(original).items():
        if tensor.endswith("ssm_dt.bias"):
            tensors |= {tensor: None, tensor.removesuffix(".bias"): data}
        elif tensor.startswith("blk.3."):
            tensors[tensor] = None
    fields = {
        "block_count": 3,
        "attention.head_count_kv": [0, 2, 0],
        "rope.dimension_sections": [2, 1, 1],
        "feed_forward_length": 0 if "moe" in name else 96,
        **dict.fromkeys(("nextn_predict_layers", "attention.recurrent_layers")),
        **dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length")),
    }
    metadata = {f"{family}.{key}": value for key, value in fields.items()}
    assert_same_logits(ggufs.rewrite(original, tmp_path / "m", metadata, tensors), original)


def test_ollamas_mistral_3(converted, tmp_path):
    def changed(name, keys, values):
        metadata = {f"mistral3.{key}": value for key, value in zip(keys, values, strict=True)}
        return ggufs.rewrite(converted / "mistral3" / "apart.gguf", tmp_path / name, metadata)

    usual = [f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "log_multiplier")]
    ollamas = [f"rope.scaling.{key}" for key in ("beta_fast", "beta_slow", "mscale_all_dim")]
    usual.append("attention.temperature_scale")
    ollamas.append("rope.scaling_beta")
    values = [2.0, 0.25, 0.5, 0.3]
    renamed = changed("ollama", usual + ollamas, [None] * 4 + values)
    assert_same_logits(renamed, changed("converter", usual, values))


def test_ollamas_name_for_qwen_2_5_vl(converted, tmp_path):
    original, metadata = converted / "qwen2" / "apart.gguf", {"general.architecture": "qwen25vl"}
    for key, field in gguf.GGUFReader(original).fields.items():
        if key.startswith("qwen2."):
            metadata |= {key: None, key.replace("qwen2", "qwen25vl"): field.contents()}
    assert_same_logits(ggufs.rewrite(original, tmp_path / "m", metadata, NOT_TEXT), original)


def as_ollama_writes(original, path, family, fields, names):
    """`fields` are without the family's name, and `names` replace parts of tensors' names."""
    stored = {key: f.contents() for key, f in gguf.GGUFReader(original).fields.items()}
    old = stored["general.architecture"]
    own = {key.partition(".")[2]: v for key, v in stored.items() if key.startswith(f"{old}.")}
    metadata = {f"{old}.{key}": None for key in own}
    metadata |= {f"{family}.{key}": value for key, value in (own | fields).items()}
    metadata |= {"general.architecture": family, "tokenizer.ggml.pre": "default"}
    tensors = dict.fromkeys(originals := ggufs.tensors_of(original))
    for name, data in originals.items():
        tensors[reduce(lambda text, pair: text.replace(*pair), names.items(), name)] = data
    return ggufs.rewrite(original, path, metadata | {"tokenizer.chat_template": None}, tensors)


GPT_OSS_NAMES = {
    "attn_output": "attn_out",
    "attn_sinks.weight": "attn_sinks",
    "post_attention_norm": "ffn_norm",
}
LATENT_NAMES = {"latent_down": "latent_in", "latent_up": "latent_out"}
NO_YARN = ("type", "yarn_beta_fast", "yarn_beta_slow")


@pytest.mark.parametrize(
    ("name", "family", "fields", "names"),
    [
        (
            "gpt_oss",
            "gptoss",
            dict.fromkeys(["expert_feed_forward_length", *(f"rope.scaling.{k}" for k in NO_YARN)]),
            GPT_OSS_NAMES,
        ),
        ("lfm2", "lfm2", {"feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
        ("olmo3", "olmo3", {}, {}),
        ("nemotron_h_moe", "nemotron_h_omni", {"rope.scaling.finetuned": None}, {}),
        ("nemotron_h_latent_moe", "nemotron_h_moe", {"moe_latent_size": None}, LATENT_NAMES),
    ],
)
def test_ollamas_names_for_the_newer_families(converted, tmp_path, name, family, fields, names):
    original = converted / name / "apart.gguf"
    assert_same_logits(as_ollama_writes(original, tmp_path / "m", family, fields, names), original)


def test_ollamas_gpt_oss_can_chat_but_not_in_its_first_form(converted, tmp_path):
    original = converted / "gpt_oss" / "apart.gguf"
    path = as_ollama_writes(original, tmp_path / "new", "gptoss", {}, GPT_OSS_NAMES)
    prompt = tiny.pool_of(path).tokenizer.render_chat([{"role": "user", "content": "Hi"}])
    assert prompt.endswith("<|start|>user<|message|>Hi<|end|><|start|>assistant")
    joined = ggufs.rewrite(path, tmp_path / "old", (), {"blk.0.ffn_gate_up_exps.weight": SPARE})
    with pytest.raises(SetupError, match="pull it again"):
        tiny.pool_of(joined)

"""Checkpoints as their publishers save them."""

import copy
import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from specrouter import Options, SetupError, SpecRouter
from specrouter.backends import load_checks
from specrouter.backends.layout import Layout
from specrouter.intake.checks import build_request
from specrouter.models import machine
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources.safetensors import Safetensors
from specrouter.models.sources.source import shapes_of
from tests import ggufs, tiny
from tests.backends.logits import PAGES, TOKENS, error, stock

_SEEING = {"hidden_size": 32, "intermediate_size": 32}
_VIT = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
    **_SEEING,
}
_QWEN_VIT = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, **_SEEING}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_QWEN_VL = {"rope_parameters": _SECTIONS, "head_dim": 16, "pad_token_id": None}
WRAPPERS = {
    "gemma3": ("gemma3", _VIT, {}),
    # With every expert chosen, no near-tie between two of them can turn on rounding.
    "gemma4": ("gemma4_moe", None, {"top_k_experts": 5}),
    "mistral3": ("mistral3", {"model_type": "pixtral", "head_dim": 16, **_VIT}, {}),
    "qwen2_5_vl": ("qwen2", _QWEN_VIT, _QWEN_VL),
    "qwen3_vl": ("qwen3", _QWEN_VIT, _QWEN_VL),
    "qwen3_vl_moe": ("qwen3_moe", _QWEN_VIT, _QWEN_VL | {"moe_intermediate_size": 64}),
    "qwen3_5": ("qwen3_5", _QWEN_VIT, {}),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN_VIT, {}),
}


def logits_of(pool):
    return pool.models[pool.target].forward([tiny.span(TOKENS, 0, 150, PAGES)])


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_inside_a_wrapper_runs_on_both_back_ends(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(load_checks, "_MOST_PARAMETERS", 1)  # As large as most of them are.
    family, vision, changes = copy.deepcopy(WRAPPERS[kind])
    text = tiny.family(family).config.to_dict() | changes
    if "vl" in kind:
        del text["model_type"]
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    tiny.save(whole, tmp_path)
    if kind == "qwen3_vl_moe":  # Published with its experts' inputs first.
        weights = load_file(tmp_path / "model.safetensors")
        for name in [name for name in weights if ".experts." in name]:
            weights[name] = whole.get_parameter(name).detach().mT.contiguous()
        save_file(weights, tmp_path / "model.safetensors")
    for backend in ("native", "torch"):
        pool = tiny.pool_of(tmp_path, backend=backend)
        assert error(logits_of(pool), stock(whole, TOKENS), 0.95) < 0.005
    counted = (whole.model.language_model, *[whole.lm_head] * (not pool.source.architecture.tied))
    assert pool.source.parameters == sum(
        value.numel() for part in counted for value in part.state_dict().values()
    )


def test_a_template_is_found_in_the_processors_file(tmp_path):
    (tiny.save(tiny.model(), tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "é{{ messages[0].content }}"}')
    assert tiny.pool_of(tmp_path).tokenizer.render_chat([{"role": "user", "content": "a"}]) == "éa"


@pytest.mark.parametrize("token", [3, 4])
def test_an_end_token_in_either_file_ends_an_answer(tmp_path, token):
    change(tiny.save(tiny.model(), tmp_path) / "config.json", eos_token_id=[0, 4])
    change(tmp_path / "generation_config.json", eos_token_id=[0, 3])
    pool = tiny.pool_of(tmp_path)
    [output] = tiny.Bench(pool).run(build_request(pool, "Hi", logit_bias={token: 100}))
    assert (output.token_ids, output.finish_reason) == ([token], "stop")


def test_a_turns_end_that_no_file_lists_ends_an_answer(tmp_path):
    (words := tiny.tokenizer()).add_tokens(["<turn|>"], special_tokens=True)
    pool = tiny.pool_of(tiny.save(tiny.model(vocab_size=260), tmp_path, words))
    [output] = tiny.Bench(pool).run(build_request(pool, "Hi", logit_bias={258: 100}))
    assert (output.token_ids, output.finish_reason) == ([258], "stop")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("file", ["", "m.gguf"])
def test_a_suppressed_token_is_never_written(tmp_path, file, temperature):
    listed = [7, 9999]
    change(tiny.save(tiny.model(), tmp_path) / "generation_config.json", suppress_tokens=listed)
    ggufs.write(tmp_path / "m.gguf", tiny.model(), None, {"tokenizer.ggml.suppress_tokens": listed})
    pool, settings = tiny.pool_of(tmp_path / file), {"max_tokens": 6, "temperature": temperature}
    [output] = tiny.Bench(pool).run(
        build_request(pool, "Hi", logit_bias={7: 100, 8: 50}, **settings)
    )
    assert output.token_ids == [8] * 6


def test_gemma_4_may_keep_the_keys_and_values_of_layers_that_share_them(tmp_path):
    file = tiny.save(tiny.family("gemma4"), tmp_path) / "model.safetensors"
    expected, weights = logits_of(tiny.pool_of(tmp_path)), load_file(file)
    for name in [name for name in weights if ".layers.1.self_attn." in name]:
        weights.setdefault(name.replace(".1.", ".3."), torch.zeros_like(weights[name]))
    save_file({name: weight.clone() for name, weight in weights.items()}, file)
    assert np.array_equal(logits_of(tiny.pool_of(tmp_path)), expected)


@pytest.mark.parametrize("beside_weights", [True, False])
def test_an_adapter_is_refused_by_name(tmp_path, beside_weights):
    if beside_weights:
        tiny.save(tiny.model(), tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"lora_A.weight": torch.ones(2, 64)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(SetupError, match=r"holds a LoRA adapter.*merge_and_unload"):
        tiny.pool_of(tmp_path)


def test_a_drafter_may_name_a_special_token_otherwise(folder, tmp_path, caplog):
    for path in tiny.save(tiny.model(), tmp_path / "renamed").glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<s>", "<begin>"))
    assert list(tiny.pool_of(folder / "big", tmp_path / "renamed").models) == ["renamed", "big"]
    assert "first '<begin>' for '<s>'" in caplog.text


def test_yarn_lengthens_the_context(tmp_path):
    config = tiny.save(tiny.model("qwen2", max_position_embeddings=64), tmp_path) / "config.json"
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    change(config, rope_parameters=None, rope_theta=1e4, rope_scaling=scaling)
    pool = tiny.pool_of(tmp_path)
    assert pool.context == 256
    expected = stock(pool.source.pretrained(), TOKENS)
    assert error(logits_of(pool), expected) < 0.005


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_longrope_takes_its_long_factors_when_its_long_context_is_asked_for(tmp_path, backend):
    model = tiny.family("phi4", original_max_position_embeddings=128)
    assert tiny.pool_of(tiny.save(model, tmp_path), backend=backend).context == 128
    pool = tiny.pool_of(tmp_path, backend=backend, max_model_len=512)
    assert pool.context == 512
    executor = pool.models[pool.target].executor
    pieces = [executor.forward([tiny.span(TOKENS, p, p + 50, PAGES)]) for p in (0, 50, 100)]
    assert error(np.concatenate(pieces), stock(model, TOKENS)) < 0.005


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("t5", {}, "a t5 model, which does not continue a text"),
        ("bert", {}, "a bert model, which does not continue a text"),
        ("vit", {}, "a vit model, which does not continue a text"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "does not continue a text"),
        ("jamba", {}, "whose recurrent state cannot be rolled back"),
        ("bloom", {}, "cannot page the attention of bloom"),
        ("llama", {"model_type": "newer"}, "is of the unknown type 'newer'; upgrade"),
        (
            "llama",
            {"quantization_config": {"quant_method": "gptq", "bits": 4}},
            "run the gptq weights",
        ),
        ("llama", {"quantization_config": {"quant_method": "mine"}}, "the mine weights"),
    ],
)
def test_what_cannot_run_is_refused_from_its_config_alone(tmp_path, kind, changes, cause):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    change(tmp_path / "config.json", **changes)
    with pytest.raises(SetupError, match=cause):
        tiny.pool_of(tmp_path, hub_kernels=True)


@pytest.fixture
def fp8(tmp_path):
    """The folder, and the model that its weights stand for."""
    model = tiny.model()
    weights = model.state_dict()
    for name in [name for name in weights if "_proj.weight" in name]:
        narrow = (weights[name] / 0.25).to(torch.float8_e4m3fn)
        weights[name].copy_(narrow.float() * 0.25)
        scales = torch.full([size // 32 for size in narrow.shape], 0.25)
        weights |= {name: narrow, f"{name}_scale_inv": scales}
    save_file(weights, tiny.save(model, tmp_path / "m") / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    change(tmp_path / "m" / "config.json", quantization_config=settings)
    return tmp_path / "m", model


def test_fp8_weights_that_are_widened_are_planned_as_they_will_be(fp8, caplog):
    with caplog.at_level(logging.INFO, "specrouter"):
        pool = tiny.pool_of(fp8[0])
    target = pool.models["m"]
    held = sum(weight.nbytes for weight in target.executor.model.parameters())
    assert target.placement.held_bytes == pytest.approx(held, rel=0.01)
    assert error(logits_of(pool), stock(fp8[1], TOKENS)) < 0.005
    assert "fp8 widened to float32" in caplog.text


@pytest.mark.parametrize(
    ("capability", "allowed", "widened"),
    [((9, 0), True, False), ((9, 0), False, True), ((8, 0), True, True)],
)
def test_kernels_are_fetched_only_where_they_run_and_are_allowed(
    fp8, monkeypatch, capability, allowed, widened
):
    monkeypatch.setattr(machine, "capability", lambda _: capability)
    monkeypatch.setattr("specrouter.backends.layout.find_spec", lambda _: True)
    pool, free = PoolSpec("p", ModelSpec("m", "m")), {"cpu": 10**10, "cuda:0": 10**10}
    [placed] = Layout(pool, {"m": Safetensors(str(fp8[0]))}, free, hub_kernels=allowed).placements
    assert placed.widened == widened
    assert replace(placed, widened=True).held_bytes > 2 * replace(placed, widened=False).held_bytes


@pytest.mark.parametrize(
    "settings",
    [
        *({"quant_method": name} for name in ("eetq", "fbgemm_fp8", "metal", "gptq", "awq", "new")),
        {"quant_method": "torchao", "load_in_4bit": True},
    ],
)
def test_weights_whose_kernels_may_be_fetched_are_refused_unless_that_is_allowed(
    tmp_path, settings
):
    AutoConfig.for_model("llama", quantization_config=settings).save_pretrained(tmp_path)
    assert not Options().hub_kernels
    with pytest.raises(SetupError, match="allow that with --hub-kernels"):
        SpecRouter(tmp_path)


def test_kernels_that_a_config_names_are_not_fetched(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels.get_kernel_hub", lambda name, **_: asked.append(name)
    )
    config = tiny.save(tiny.family("mixtral"), tmp_path) / "config.json"
    change(config, attn_implementation="kernels-community/any", experts_implementation="sonicmoe")
    assert shapes_of(tiny.pool_of(tmp_path).source.config)
    assert not asked


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("file", ["", "m.gguf"])
def test_layers_take_the_hubs_kernels_only_if_that_is_allowed(tmp_path, monkeypatch, file, allowed):
    """transformers would swap them in unasked. It has none for a CPU, so its call is watched."""
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: asked.append(1))
    ggufs.write(tiny.save(tiny.model(), tmp_path) / "m.gguf", tiny.model())
    tiny.pool_of(tmp_path / file, backend="torch", hub_kernels=allowed)
    assert bool(asked) == allowed

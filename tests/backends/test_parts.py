"""Layers and parts that no family has yet, in families that these tests describe."""

from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from specrouter import SetupError, SpecRouter
from specrouter.backends.native import support as native
from specrouter.backends.native.executor import NativeExecutor, open_cpu
from specrouter.backends.opening import open_pool
from specrouter.backends.triton import support as triton
from specrouter.models.architecture import from_json, to_json
from specrouter.models.executor import Capacity
from specrouter.models.families import known, llama, qwen3_5
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.feed_forward import Experts, GatedMlp, SigmoidExperts
from specrouter.models.pool_file import read_pool
from specrouter.models.sources.safetensors import Safetensors
from tests import tiny
from tests.backends.logits import as_kept
from tests.speculation.exactness import assert_identical

TOKENS = np.random.default_rng(0).integers(tiny.VOCABULARY, size=40).tolist()
PAGES = [2, 0, 1]


def add_family(monkeypatch, kind, complete):
    monkeypatch.setitem(known._FAMILIES, kind, SimpleNamespace(complete=complete))


def native_errors(source, model):
    """Of each row, against transformers. A row has the same bits alone as in a prompt."""
    executor = NativeExecutor.load(source, "none", Capacity(4, 4, 2), open_cpu(1)[0])
    logits = executor.forward([tiny.span(TOKENS, 0, len(TOKENS), PAGES)])
    singly = [executor.forward([tiny.span(TOKENS, p, p + 1, PAGES)]) for p in range(len(TOKENS))]
    assert np.concatenate(singly).tobytes() == logits.tobytes()
    last = executor.forward([tiny.span(TOKENS, 0, len(TOKENS), PAGES, 1)])
    assert last.tobytes() == logits[-1:].tobytes()
    expected = as_kept(model, TOKENS)
    return (logits - expected).std(axis=1) / expected.std(axis=1)


@pytest.fixture
def halved(tmp_path, monkeypatch):
    """Its layers have an MLP and attention by turns. For transformers, the other half adds zero."""
    model = tiny.model(num_hidden_layers=5)
    for index, layer in enumerate(model.model.layers):
        (layer.mlp.down_proj if index % 2 else layer.self_attn.o_proj).weight.data.zero_()

    def complete(outline, config):
        whole = llama.complete(outline, config)
        layers = (
            replace(layer, blocks=(layer.blocks[1 - index % 2],))
            for index, layer in enumerate(whole.layers)
        )
        return replace(whole, layers=tuple(layers))

    add_family(monkeypatch, "llama", complete)
    return model, tiny.save(model, tmp_path / "halved")


def test_a_layer_may_have_only_a_mixer_or_only_an_mlp(halved):
    model, folder = halved
    source = Safetensors(str(folder))
    absent = [f"layers.{i}.{'mlp' if i % 2 else 'self_attn'}." for i in range(5)]
    source.tensors = {n: t for n, t in source.tensors.items() if not any(a in n for a in absent)}
    assert list(source.architecture.mixers) == [1, 3]
    assert native_errors(source, model).max() < 0.005


def test_a_model_of_such_layers_is_drafted_for_by_its_first_ones(halved, tmp_path):
    def pool_with(layers):
        text = f'[target]\nmodel = "halved"\n[[drafters]]\nname = "first"\nlayers = {layers}\n'
        (tmp_path / "pool.toml").write_text(text + "from_target = true\n")
        return open_pool(read_pool(tmp_path / "pool.toml"), threads=1, backend="native")

    pool = pool_with(4)
    # Two layers, two heads of 16, keys and values, two bytes each.
    assert pool.models[pool.target].placement.kv_bytes == 2 * (2 * 16 + 4) * 2 * 2
    choice = {"chain": ["first", pool.target], "lengths": [3]}
    batch = [(TOKENS, {"max_tokens": 30, "seed": 1, "ignore_eos": True}, choice)]
    assert_identical(pool, batch, bench := tiny.Bench(pool))
    assert bench.rows("first")
    with pytest.raises(SetupError, match="first needs more layers"):
        pool_with(1)


@pytest.mark.parametrize("normalised", [False, True])
def test_a_router_may_be_a_sigmoid(tmp_path, monkeypatch, normalised):
    """GLM-4.5's is, when it has one group of experts."""
    settings = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny.model("glm4_moe", first_k_dense_replace=0, norm_topk_prob=normalised, **settings)
    tiny.save(model, tmp_path)

    def source_with(kind):
        def complete(outline, config):
            experts = kind(GatedMlp("mlp.experts", 32, "silu"), "mlp.gate", 6, 2, normalised)
            if kind is SigmoidExperts:
                experts = replace(experts, preferences="mlp.gate.e_score_correction_bias")
            shared = GatedMlp("mlp.shared_experts", 32, "silu")
            layers = (llama.layer(m, experts, shared) for m in llama.mixers(outline, config))
            return llama.with_layers(outline, config, layers)

        add_family(monkeypatch, "glm4_moe", complete)
        return Safetensors(str(tmp_path))

    # At a near-tie, rounding sends a row to another expert.
    assert np.quantile(native_errors(source_with(SigmoidExperts), model), 0.9) < 0.005
    assert native_errors(source_with(Experts), model).min() > 0.01
    assert native.obstacle(source_with(SigmoidExperts)) is None
    if find_spec("triton"):
        assert triton.obstacle(source_with(Experts)) is None
        assert "no code for its part SigmoidExperts" in triton.obstacle(source_with(SigmoidExperts))


def test_a_back_end_names_a_part_that_it_has_no_code_for(tmp_path, monkeypatch, caplog):
    class OtherMlp(GatedMlp):
        pass

    def complete(outline, config):
        mlp = OtherMlp("mlp", config.intermediate_size, config.hidden_act)
        layers = (llama.layer(mixer, mlp) for mixer in llama.mixers(outline, config))
        return llama.with_layers(outline, config, layers)

    add_family(monkeypatch, "llama", complete)
    folder, cause = tiny.save(tiny.model(num_hidden_layers=1), tmp_path / "m"), "its part OtherMlp"
    shape = Safetensors(str(folder)).architecture
    assert from_json(to_json(shape)) == shape
    with pytest.raises(SetupError, match=f"m cannot run natively: .* has no code for {cause}"):
        tiny.pool_of(folder, backend="native")
    with caplog.at_level("INFO"):
        assert tiny.pool_of(folder, threads=1).models["m"].executor.backend == "torch"
    assert cause in caplog.text


def test_torch_refuses_a_mixer_that_it_cannot_roll_back(tmp_path, monkeypatch):
    class OtherNet(DeltaNet):
        pass

    monkeypatch.setattr(qwen3_5, "DeltaNet", OtherNet)
    with pytest.raises(SetupError, match=r"on torch: .* has no code for its part OtherNet"):
        tiny.pool_of(tiny.save(tiny.family("qwen3_5"), tmp_path), threads=1)


def test_a_model_with_windows_and_recurrence_is_refused_before_its_weights_are_read(tmp_path):
    config = tiny.family("qwen3_5").config
    config.layer_types[1], config.sliding_window = "sliding_attention", 9
    config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="has both sliding-window and recurrent layers"):
        SpecRouter(target=tmp_path)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("intermediate_size", "mlp.gate_proj has the size 192, .* should have 384"),
        ("num_key_value_heads", "self_attn.q_proj has the size 128, .* should have 192"),
        ("vocab_size", "embed_tokens has the size 258, .* should have 516"),
    ],
)
def test_a_tensor_that_does_not_fit_its_part_is_named(tmp_path, monkeypatch, setting, cause):
    # This format has an earlier check of its own, which a GGUF file lacks.
    monkeypatch.setattr(Safetensors, "check_shapes", lambda _: None)
    model = tiny.model(num_hidden_layers=1)
    setattr(model.config, setting, 2 * getattr(model.config, setting))
    with pytest.raises(SetupError, match=f"does not match its config: .*{cause}"):
        tiny.pool_of(tiny.save(model, tmp_path), threads=1)

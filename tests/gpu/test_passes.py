"""Whole passes of the Triton back end, and its checks at load."""

import logging

import numpy as np
import pytest
import torch

from benchmarks import launches
from specrouter import SetupError
from specrouter.backends import layout, load_checks
from specrouter.backends.triton import executor as executor_module
from specrouter.backends.triton import weights
from specrouter.backends.triton.kernels import product
from specrouter.backends.triton.parts import attention
from specrouter.models.pool import Model
from tests import tiny
from tests.gpu.executors import GPU, load, logits, recorder

TOKENS = np.random.default_rng(0).integers(tiny.VOCABULARY, size=12).tolist()
# The fewest layers that have every kind of the family's.
FEW = {
    "smollm3": {"num_hidden_layers": 2, "no_rope_layer_interval": 2},
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4": {},
    "granite4": {"num_hidden_layers": 1, "layer_types": ["attention"]},
    "qwen3_5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe": {"num_hidden_layers": 1, "layer_types": ["linear_attention"]},
}
FEW["gemma4_moe"], FEW["qwen3_next_moe"] = FEW["gemma3"], FEW["qwen3_5_moe"]


def few_layers(name, **changes):
    return tiny.family(name, **FEW.get(name, {"num_hidden_layers": 1}) | changes)


def stock(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].detach().numpy()


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Its context keeps the checks brief, and still overfills the small tile."""
    model = tiny.model(num_hidden_layers=1, max_position_embeddings=18)
    return tiny.save(model, tmp_path_factory.mktemp("short") / "m")


@pytest.mark.parametrize("name", tiny.TRITON_FAMILIES)
def test_each_family_gives_transformers_logits(tmp_path, name):
    tokens = TOKENS * (3 if name == "mistral3" else 1)  # Its queries grow from position 32.
    model = few_layers(name)
    ours = logits(load(tiny.save(model, tmp_path)), tiny.span(tokens, 0, len(tokens), [3, 1, 2], 9))
    np.testing.assert_allclose(ours, stock(model, tokens)[-9:], atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4_moe", "qwen3_5_moe"])
def test_a_rows_bits_are_the_same_in_pieces_on_a_fork_and_in_graphs(tmp_path, name):
    """Between them these launch every kernel of a pass."""
    model = few_layers(name, max_position_embeddings=23)
    dtype = "bfloat16" if GPU else "float32"
    executor = load(tiny.save(model, tmp_path), dtype)
    source, recurrent = executor.placement.source, name == "qwen3_5_moe"
    whole = load_checks.whole_logits(executor.forward, source)
    assert load_checks.agree(whole, load_checks.stock_logits(model, source), dtype)
    executor.record(recorder())
    np.testing.assert_array_equal(
        load_checks.pieced_logits(executor.forward, source, recurrent), whole
    )


def test_a_rows_bits_are_the_same_beside_other_requests_and_in_a_pass_that_is_cut(
    tmp_path, monkeypatch
):
    executor = load(tiny.save(few_layers("qwen3_moe"), tmp_path), "float16")
    span, mate = tiny.span(TOKENS, 0, 3, [1]), tiny.span(TOKENS[::-1] * 2, 0, 15, [0], 1)
    alone = logits(executor, span)
    np.testing.assert_array_equal(logits(executor, mate, span)[1:], alone)
    monkeypatch.setattr(executor_module, "_MOST_ROWS", 4)
    np.testing.assert_array_equal(logits(executor, span, span), [*alone, *alone])


def test_a_gguf_file_runs_in_its_blocks_with_other_types_for_gates_and_ups(tmp_path):
    pytest.importorskip("gguf")
    from tests import ggufs

    model = tiny.model(**ggufs.WIDE | {"num_hidden_layers": 1, "intermediate_size": 256})
    types = {"v_proj": "Q6_K", "up_proj": "Q5_0", "down_proj": "Q8_0"}
    path = ggufs.write(tmp_path / "m.gguf", model, lambda n: types.get(n.split(".")[-2], "Q4_K"))
    executor = load(path, "float16")
    ours, expected = logits(executor, tiny.span(TOKENS, 0, 3, [0])), stock(model, TOKENS[:3])
    assert (ours - expected).std() < 0.01 * expected.std()
    held = [p for m in executor.weights.packed.values() for p in m.planes if p is not None]
    assert sum(p.nbytes for p in held) == pytest.approx(executor.placement.held_bytes, rel=0.01)


def test_a_delta_net_may_take_its_heads_in_a_gguf_files_order(tmp_path):
    model = few_layers("qwen3_5", num_hidden_layers=1, layer_types=["linear_attention"])
    expected, weight = stock(model, TOKENS[:3]), model.model.layers[0].linear_attn.out_proj.weight
    weight.data = weight.view(64, 2, 3, 16).transpose(1, 2).reshape(64, -1)
    model.config.tiled_value_heads = True
    ours = logits(load(tiny.save(model, tmp_path)), tiny.span(TOKENS, 0, 3, [0]))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_tensor_of_another_size_never_reaches_a_kernel(tmp_path):
    model = tiny.model(num_hidden_layers=1)
    model.config.intermediate_size *= 2
    with pytest.raises(
        SetupError, match=r"gate_proj.weight is \[96, 64\], and should be \[192, 64"
    ):
        load(tiny.save(model, tmp_path))


@pytest.mark.parametrize(
    ("cause", "promise", "warning"),
    [
        ("tile", "bitwise", "need one size of tile"),
        ("rows", "up to rounding", "depend on its batch"),
    ],
)
def test_the_promise_follows_what_the_device_does(
    short, monkeypatch, caplog, cause, promise, warning
):
    multiply = product.multiply

    def unsteady(out, stack, inputs, tile, *others, **named):
        multiply(out, stack, inputs, tile, *others, **named)
        out *= 1 + 1e-6 * (tile if cause == "tile" else len(inputs))

    monkeypatch.setattr(product, "multiply", unsteady)
    executor = load(short)
    executor.check_and_capture(None)
    assert executor.promise == promise
    assert warning in caplog.text


def test_graphs_that_change_the_logits_are_dropped_and_the_promise_stays(short, caplog):
    def stale(run):
        result = run()
        return lambda: result

    executor = load(short)
    executor.check_and_capture(stale)
    assert (executor.graphs, executor.promise) == (None, "bitwise")
    assert "m runs without CUDA graphs: the logits differ" in caplog.text


@pytest.mark.parametrize("fault", ["differs", "raises"])
def test_a_model_whose_kernels_fail_runs_on_transformers(short, monkeypatch, caplog, fault):
    def broken(scratch, queries, *_):
        return torch.ones_like(queries.flatten(1)) if fault == "differs" else 1 / 0

    monkeypatch.setattr(attention, "attend", broken)
    monkeypatch.setattr(layout, "_own_backend", lambda *_: "triton")  # On the CPU too.
    with caplog.at_level(logging.WARNING):
        pool = tiny.pool_of(short)
    assert "m failed its check on the triton back end" in caplog.text
    assert (pool.models["m"].executor.backend, pool.promise) == ("torch", "up to rounding")
    assert list(pool.models) == ["m"]
    with pytest.raises(SetupError, match=r"m cannot run on Triton: .*use the torch back end"):
        tiny.pool_of(short, backend="triton")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (None, None),
        ("quantiser", "its quantised model.layers.0.self_attn.q_proj is far from the file's"),
        ("scale", "its logits there differ from transformers'"),
    ],
)
def test_only_a_true_copy_of_the_target_is_kept(short, monkeypatch, caplog, fault, cause):
    quantise, forward = weights.quantise, executor_module.TritonExecutor.forward

    def halved(executor, spans):
        """An error of 0.5, which rounding to int4 alone can give a real model."""
        return forward(executor, spans) / (2 if executor.weights.quantization == "int4" else 1)

    if fault == "quantiser":
        monkeypatch.setattr(weights, "quantise", lambda whole, bits: quantise(whole.flip(0), bits))
    elif fault == "scale":
        monkeypatch.setattr(executor_module.TritonExecutor, "forward", halved)
    monkeypatch.setattr(executor_module.TritonExecutor, "check_and_capture", lambda *_: None)
    assert ("m-int4" in tiny.pool_of(short, backend="triton").models) == (fault is None)
    assert fault is None or f"Leaving out m-int4: {cause}" in caplog.text


def test_a_dense_layer_and_sampling_take_few_launches(tmp_path):
    for name in ("qwen3", "gemma4", "qwen3_5"):
        executor = load(tiny.save(few_layers(name), tmp_path / name))
        assert 5 < launches.per_layer(executor) <= 12
    model = Model(executor.placement, executor, tiny.VOCABULARY)
    assert 20 < launches.per_pass(model, 1) == launches.per_pass(model, 3) <= 40

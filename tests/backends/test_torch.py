from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TorchAoConfig

from specrouter import EngineError, SetupError, SpecRouter
from specrouter.backends.opening import open_pool
from specrouter.backends.transformers import attention, loading
from specrouter.intake.checks import build_request
from specrouter.models.pool_file import choose_pool, read_pool
from specrouter.models.sources.safetensors import Safetensors
from tests import tiny

TOKENS = list(range(5, 45))


def pool_from(folder, text):
    (folder / "pool.toml").write_text(text)
    return open_pool(read_pool(folder / "pool.toml"))


def greedy(pool, speculation, prompt=TOKENS):
    settings = {"max_tokens": 30, "min_tokens": 30, "temperature": 0, "speculation": speculation}
    return tiny.Bench(pool).run(build_request(pool, prompt, **settings))[0]


def generated(model, prompt=TOKENS):
    prompt = torch.tensor([prompt])
    settings = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[
        0, prompt.shape[1] :
    ].tolist()


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name not in tiny.CPU_FAMILIES])
def test_each_family_gives_transformers_logits_and_its_greedy_text(tmp_path, name):
    model = tiny.family(name)
    drafts = [tiny.save(tiny.blurred(model, 0.05, seed), tmp_path / f"d{seed}") for seed in (1, 2)]
    pool = tiny.pool_of(tiny.save(model, tmp_path / "big"), *drafts, backend="torch")

    executor = pool.models["big"].executor
    mate = tiny.span(TOKENS[::-1], 0, 7, [0], 0)
    pages = [5, 1, 3]
    executor.forward([mate, tiny.span([*TOKENS[:20], 9, 9, 9], 0, 23, pages, 0)])
    logits = executor.forward([tiny.span(TOKENS, 20, 40, pages), mate])
    expected = model(torch.tensor([TOKENS])).logits[0, 20:].detach().numpy()
    np.testing.assert_allclose(logits, expected, atol=2e-4)

    output = greedy(pool, {"chain": ["d1", "d2", "big"]})
    assert output.token_ids == generated(model)
    assert output.metrics.report()["num_accepted_draft_tokens"] > 0


def test_the_real_distilgpt2_drafts_for_gpt2():
    pool = open_pool(choose_pool("gpt2", None, ()))
    model = AutoModelForCausalLM.from_pretrained(pool.source.folder)
    prompt = pool.tokenizer.encode("The lighthouse stood on a rock two miles from", 99)
    logits = pool.models["gpt2"].forward([tiny.span(prompt, 0, len(prompt), [0])])
    np.testing.assert_allclose(logits, model(torch.tensor([prompt])).logits[0].detach(), atol=2e-3)
    output = greedy(pool, {"chain": ["distilgpt2", "gpt2"], "lengths": [4]}, prompt)
    assert output.token_ids == generated(model, prompt)
    assert output.metrics.report()["mean_acceptance_length"] > 1.5


def test_each_model_has_its_own_back_end_and_precision(folder, tmp_path):
    pool = pool_from(
        tmp_path,
        f"""
        target = {{model = "{folder}/big", backend = "torch"}}
        drafters = [
            {{name = "native", model = "{folder}/near"}},
            {{name = "half", model = "{folder}/near", dtype = "bfloat16"}},
            {{name = "int8", model = "{folder}/near", backend = "torch", quantization = "int8"}},
            {{name = "int4", model = "{folder}/near", backend = "torch", quantization = "int4"}},
            {{name = "first", from_target = true, layers = 2}},
        ]""",
    )
    executors = {name: model.executor for name, model in pool.models.items()}
    assert [name for name, e in executors.items() if e.backend == "native"] == ["native"]
    assert executors["half"].model.dtype == torch.bfloat16
    assert executors["first"].memory is executors["big"].memory
    assert len(executors["first"].model.model.layers) == 2
    for name in ("int8", "int4"):
        weight = executors[name].model.model.layers[0].mlp.up_proj.weight
        assert type(weight).__module__.startswith("torchao")
    assert pool.promise == "up to rounding"
    expected = generated(tiny.model())
    for chain in (list(pool.models), *([name, "big"] for name in list(pool.models)[:-1])):
        output = greedy(pool, {"chain": chain})
        assert output.token_ids == expected
        assert output.metrics.report()["num_accepted_draft_tokens"] > 0


def test_a_checkpoint_that_is_already_quantised_runs_on_torch(folder, tmp_path):
    config = TorchAoConfig(loading._recipe("int8", "cpu"))
    model = AutoModelForCausalLM.from_pretrained(folder / "big", quantization_config=config)
    pool = tiny.pool_of(tiny.save(model, tmp_path / "big"), folder / "near")
    assert pool.models["big"].executor.backend == "torch"
    assert greedy(pool, {"chain": ["near", "big"]}).token_ids == generated(model)


def test_a_model_under_accelerates_hooks_runs(folder, tmp_path, monkeypatch):
    """With one device, a layer kept on disk stands in for a layer on a second GPU."""
    load = AutoModelForCausalLM.from_pretrained
    whole = tiny.pool_of(folder / "big").models["big"].placement
    spread = loading.spread(replace(whole, shares={"cpu": 0.6, "disk": 0.4}))
    changes = {"device_map": spread, "offload_folder": tmp_path}
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda *a, **k: load(*a, **k | changes)
    )
    pool = tiny.pool_of(folder / "big", backend="torch")
    assert hasattr(pool.models["big"].executor.model.model.layers[2], "_hf_hook")
    assert greedy(pool, {"chain": ["ngram", "big"]}).token_ids == generated(tiny.model())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mamba", {}),
        ("mamba2", {}),
        ("bamba", {}),
        ("jamba", {}),
    ],
)
def test_a_model_with_recurrent_state_is_refused_by_name(tmp_path, kind, changes):
    AutoConfig.for_model(kind, num_hidden_layers=2, **changes).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=f"a {kind} model, whose recurrent state cannot be rolled"):
        SpecRouter(target=tmp_path)


def test_a_model_with_its_own_attention_is_refused_by_name(tmp_path):
    tiny.save(tiny.model("bloom"), tmp_path)
    with pytest.raises(SetupError, match="cannot page the attention of bloom"):
        SpecRouter(target=tmp_path)


def test_logits_that_differ_from_transformers_are_caught_at_load(folder, monkeypatch):
    attend = attention.attend_to
    monkeypatch.setattr(
        attention, "attend_to", lambda q, k, v, _, terms: attend(q, k, v, None, terms)
    )
    with pytest.raises(SetupError, match="its logits over paged KV differ"):
        tiny.pool_of(folder / "big", backend="torch")


def test_the_context_ends_where_rope_would_depend_on_the_batch(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1] * 8,
        "long_factor": [4] * 8,
    }
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 128}
    tiny.family("phi3", **changes).save_pretrained(tmp_path)
    assert Safetensors(str(tmp_path)).architecture.context == 128


def test_running_out_of_memory_fails_only_the_request_that_does_not_fit(folder):
    pool = tiny.pool_of(folder / "big", backend="torch")

    def small_device(_, __, given):
        if given["input_ids"].shape[1] > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")

    pool.models["big"].executor.model.register_forward_pre_hook(small_device, with_kwargs=True)
    settings = {"max_tokens": 30, "min_tokens": 30, "temperature": 0, "speculation": "off"}
    *fitting, long = [build_request(pool, p, **settings) for p in (TOKENS, TOKENS[::-1], [7] * 60)]
    bench = tiny.Bench(pool)
    bench.add(*fitting, long)
    bench.finish()
    assert bench.output(fitting[0]).token_ids == generated(tiny.model())
    assert bench.output(fitting[1]).finish_reason
    with pytest.raises(EngineError, match="out of memory"):
        bench.output(long)
    bench.assert_no_leak()


def test_a_device_that_is_full_for_a_while_does_not_stop_the_engine(folder):
    with SpecRouter(target=folder / "big", backend="torch") as router:
        model = router.pool.models["big"].executor.model
        hook = model.register_forward_pre_hook(
            Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
        )
        with pytest.raises(EngineError, match="out of memory"):
            router.generate("abc")
        router.chain()  # The round is over.
        hook.remove()
        assert router.generate("abc", max_tokens=3).finish_reason


def test_a_missing_tensor_is_never_made_up(tmp_path):
    model = tiny.model()
    weights = {
        name: weight for name, weight in model.state_dict().items() if "1.mlp.up" not in name
    }
    with pytest.raises(SetupError, match=r"lacks the tensor model\.layers\.1\.mlp\.up_proj"):
        tiny.pool_of(tiny.save(model, tmp_path, state_dict=weights), backend="torch")

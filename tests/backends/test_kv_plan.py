"""The plan of KV memory, against what really is kept."""

import pytest
import torch

from specrouter import SetupError
from specrouter.backends.kv_plan import KvPlan
from specrouter.profiling.calibration import _time_pass
from tests import tiny

_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": 0,
}
MODELS = {
    "deepseek_v3": lambda: tiny.model("deepseek_v3", first_k_dense_replace=1, **_LATENT | _EXPERTS),
    "glm4_moe_lite": lambda: tiny.model("glm4_moe_lite", **_LATENT | _EXPERTS),
    "glm4_moe": lambda: tiny.model("glm4_moe", head_dim=32, **_EXPERTS),
    **{
        name: lambda name=name: tiny.family(name)
        for name in ("gemma4", "gemma4_moe", "qwen3_5", "gpt_oss")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_is_what_the_torch_back_end_allocates(tmp_path, name):
    pool = tiny.pool_of(tiny.save(MODELS[name](), tmp_path / "m"), backend="torch")
    model = pool.models["m"]
    memory = model.executor.memory
    held = [*memory.global_.layers.values(), *memory.local.layers.values()]
    held += [part for layer in memory._states.values() for part in layer]
    planned = model.placement.memory_bytes(KvPlan(pool.pages, pool.local_limits).capacity("m"))
    assert planned == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.03)


def test_a_window_keeps_only_itself_so_the_same_memory_holds_a_longer_context(tmp_path):
    tiny.save(tiny.family("gemma3", max_position_embeddings=10**5, sliding_window=64), tmp_path)
    # Keys and values × heads × (dim × bytes + a scale). One of its six has no window.
    layer = 2 * 2 * (16 * 2 + 4)
    memory = layer * (10**5 + 5 * 22 * 16)
    pool = tiny.pool_of(tmp_path, kv_memory=memory, max_model_len=10**5)
    assert (pool.context, pool.local_limits[pool.target].max_requests) == (10**5, 1)
    with pytest.raises(SetupError, match="too small for 100000 tokens"):
        tiny.pool_of(tmp_path, kv_memory=memory - 1, max_model_len=10**5)
    shared = tiny.pool_of(tmp_path, kv_memory=memory)
    assert shared.context > 3 * memory / (6 * layer)
    assert shared.local_limits[pool.target].max_requests > 16


def test_memory_too_small_for_one_window_keeps_a_shorter_context_whole(tmp_path):
    tiny.save(tiny.model("mistral", max_position_embeddings=10**4, sliding_window=4096), tmp_path)
    pool = tiny.pool_of(tmp_path, kv_memory=3 * 144 * 1024)
    assert (pool.context, pool.local_limits) == (1024, {})


def test_a_mixture_is_sized_by_the_experts_that_a_row_reads(tmp_path):
    model = tiny.family("qwen3_moe", num_experts=32).to(torch.bfloat16)
    pool = tiny.pool_of(tiny.save(model, tmp_path / "m"))
    placement, whole = pool.models["m"].placement, 2 * model.num_parameters()
    unread = 2 * (3 * 30 * 3 * 32 * 64 + tiny.VOCABULARY * 64)  # The other experts, and a table.
    assert (placement.held_bytes, placement.read_bytes) == (whole, whole - unread)


def test_a_timed_pass_sends_its_rows_to_different_experts(pool, monkeypatch):
    seen, model = [], pool.models["big"]
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda spans: seen.extend(spans) or forward(spans))
    _time_pass(model, 32)
    assert len({token for span in seen for token in span.tokens}) == 32

"""At load, only the first layers of a large model are compared with transformers'."""

import gguf
import numpy as np
import pytest

from specrouter import SetupError
from specrouter.backends import load_checks
from specrouter.backends.transformers import streaming
from tests import ggufs, tiny


@pytest.fixture(autouse=True)
def compared(monkeypatch):
    """Makes every model count as large, and lists the layers of each comparison."""
    counts, stock_logits = [], load_checks.stock_logits

    def counted(model, *others):
        counts.append(len(model.get_decoder().layers))
        return stock_logits(model, *others)

    monkeypatch.setattr(load_checks, "_MOST_PARAMETERS", 1)
    monkeypatch.setattr(load_checks, "stock_logits", counted)
    return counts


@pytest.mark.parametrize(
    ("name", "changes", "layers"),
    [
        ("llama3", {}, 1),
        ("gpt_oss", {"num_hidden_layers": 4}, 2),
        ("gemma3", {"num_hidden_layers": 8}, 6),
        ("gemma4", {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}, 2),
        ("qwen3_5", {}, 2),
        ("nemotron_h_latent_moe", {}, 3),
    ],
)
def test_one_layer_of_each_kind_is_enough(tmp_path, compared, name, changes, layers):
    pool = tiny.pool_of(tiny.save(tiny.family(name, **changes), tmp_path), backend="native")
    assert compared == [layers] and layers < len(pool.source.architecture.layers)


def test_nan_in_a_later_norm_or_expert_is_still_named(tmp_path):
    for name in ("input_layernorm.weight", "mlp.experts.down_proj"):
        broken = tiny.family("qwen3_moe")
        broken.model.layers[-1].get_parameter(name).data.view(-1)[-1] = np.nan
        with pytest.raises(SetupError, match="holds NaN"):
            tiny.pool_of(tiny.save(broken, tmp_path / name))


def test_a_difference_is_still_found(tmp_path, compared, monkeypatch):
    multiply = streaming._multiply
    monkeypatch.setattr(streaming, "_multiply", lambda *given: -multiply(*given))
    with pytest.raises(SetupError, match="differ from transformers'"):
        tiny.pool_of(tiny.save(tiny.model(num_hidden_layers=3), tmp_path), backend="native")
    assert compared == [1, 3]


@pytest.mark.parametrize("dtype", ["F16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("matrix", ["attn_q", "attn_v", "ffn_gate", "ffn_up", "ffn_down"])
def test_nan_in_a_later_layer_is_still_named(tmp_path, dtype, matrix):
    path = ggufs.write(tmp_path / "m.gguf", tiny.model(**ggufs.WIDE), lambda _: dtype)
    tensors = gguf.GGUFReader(path, "r+").tensors
    [data] = (each.data for each in tensors if each.name == f"blk.1.{matrix}.weight")
    data[3].view(np.float16)[0] = np.nan  # A weight, or a block's scale.
    with pytest.raises(SetupError, match=r"layers\.1\..*holds NaN"):
        tiny.pool_of(path)

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specrouter import SetupError, SpecRouter
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.torch.executor import TorchExecutor
from tests import tiny

TOKENS = list(range(5, 45))


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("qwen2", {}), ("mistral", {"sliding_window": 9})]
)
def test_logits_agree_with_transformers_across_batches_and_a_rollback(tmp_path, kind, changes):
    model = tiny.model(kind, **changes)
    model.save_pretrained(tmp_path)
    executor = TorchExecutor(Checkpoint(str(tmp_path)), "cpu", 8, 1)
    mate, pages = tiny.span(TOKENS[::-1], 0, 7, [0], 0), [5, 1, 3]
    executor.forward([mate, tiny.span([*TOKENS[:20], 9, 9, 9], 0, 23, pages, 0)])
    logits = executor.forward([tiny.span(TOKENS, 20, 40, pages), mate])
    expected = model(torch.tensor([TOKENS])).logits[0, 20:].detach().numpy()
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_native_drafter_under_a_torch_target_gives_what_generate_gives(folder, tmp_path):
    path = tmp_path / "mixed.toml"
    path.write_text(
        f'[target]\nmodel = "{folder}/big"\nbackend = "torch"\n'
        f'[[drafters]]\nmodel = "{folder}/near"'
    )
    expected = tiny.model().generate(torch.tensor([TOKENS]), max_new_tokens=30, do_sample=False)
    with SpecRouter(path) as router:
        chain = {"chain": ["near", "big"], "lengths": [4]}
        output = router.generate(TOKENS, max_tokens=30, temperature=0, speculation=chain)
        assert [model["backend"] for model in router.profile()["models"]] == ["native", "torch"]
        assert router.chain()["promise"] == "up to rounding"
    assert output.token_ids == expected[0, len(TOKENS) :].tolist()
    assert output.metrics.report()["num_accepted_draft_tokens"] > 0


def test_a_model_with_recurrent_state_is_refused(tmp_path):
    config = AutoConfig.for_model(
        "lfm2",
        vocab_size=tiny.VOCABULARY,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention"],
        initializer_range=0.2,
    )
    tiny.save(AutoModelForCausalLM.from_config(config), tmp_path)
    with pytest.raises(SetupError, match="cannot be rolled back"):
        SpecRouter(target=tmp_path)


def test_a_missing_device_is_named(folder):
    with pytest.raises(SetupError, match="cannot use the device 'cuda:63'"):
        TorchExecutor(Checkpoint(str(folder / "big")), "cuda:63", 8, 1)

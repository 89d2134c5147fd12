"""Placement on machines that are only described, of checkpoints that have shapes but no weights."""

import logging

import pytest
import torch
from accelerate.utils import check_device_map
from transformers import AutoConfig, AutoModelForCausalLM

from specrouter import SetupError
from specrouter.backends import cards
from specrouter.backends.layout import Layout
from specrouter.backends.native import support
from specrouter.backends.transformers.loading import spread
from specrouter.models import machine
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources.safetensors import Safetensors
from specrouter.models.sources.source import Tensor
from tests import tiny

GB = 10**9
SHAPES = {"1b": (2048, 8192, 16, 32), "8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    found = {}
    for name, (width, inner, layers, heads) in SHAPES.items():
        folder = tmp_path_factory.mktemp(name)
        config = AutoConfig.for_model(
            "llama",
            vocab_size=128256,
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
            max_position_embeddings=131072,
            tie_word_embeddings=name == "1b",
        )
        config.save_pretrained(folder)
        with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
            weights = AutoModelForCausalLM.from_config(config).named_parameters()
            tensors = {key: Tensor(folder, "BF16", list(weight.shape)) for key, weight in weights}
            patch.setattr(Safetensors, "_list_tensors", lambda *_, tensors=tensors: tensors)
            found[name] = Safetensors(str(folder))
    return found


def lay_out(checkpoints, gpus, *models, backend="auto", **options):
    *drafters, target = (ModelSpec(m, m) if isinstance(m, str) else m for m in models)
    free = {"cpu": 64 * GB} | {f"cuda:{i}": size * GB for i, size in enumerate(gpus)}
    return Layout(PoolSpec("pool", target, tuple(drafters)), checkpoints, free, backend, **options)


@pytest.mark.parametrize(
    ("gpus", "models", "expected"),
    [
        ([], ["1b", "8b"], ["native cpu", "native cpu"]),
        ([25], ["1b", "8b"], ["torch cuda:0", "torch cuda:0"]),
        ([20], ["1b", "8b"], ["native cpu", "torch cuda:0"]),
        ([8], ["1b", "8b"], ["torch cuda:0", "native cpu"]),
        ([8, 20], ["1b", "8b"], ["torch cuda:0", "torch cuda:1"]),
        ([12, 12], ["8b"], ["torch cuda:0,cuda:1"]),
        (
            [80, 80, 80],
            ["1b", "8b", "70b"],
            ["torch cuda:0", "torch cuda:1", "torch cuda:0,cuda:1,cuda:2"],
        ),
        ([80], [ModelSpec("1b", "1b", device="cpu"), "8b"], ["native cpu", "torch cuda:0"]),
    ],
)
def test_auto_uses_the_fewest_gpus_that_hold_each_model(checkpoints, gpus, models, expected):
    placements = lay_out(checkpoints, gpus, *models).placements
    assert [f"{p.spec.backend} {p.device}" for p in placements] == expected


def test_the_native_back_end_keeps_a_pool_on_the_cpu(checkpoints):
    assert lay_out(checkpoints, [80], "8b", backend="native").placements[0].device == "cpu"


def test_a_drafter_is_quantised_only_where_that_makes_it_faster(checkpoints):
    drafter = ModelSpec("1b", "1b", "auto")
    chosen = [lay_out(checkpoints, gpus, drafter, "8b").placements[0] for gpus in ([], [80])]
    assert [placement.spec.quantization for placement in chosen] == ["int6", "none"]


@pytest.mark.parametrize(
    ("capability", "missing", "options", "expected"),
    [
        ((8, 0), None, {}, ["triton int8 bfloat16", "triton none bfloat16"]),
        ((8, 0), None, {"backend": "torch"}, ["torch none bfloat16"] * 2),
        ((9, 0), "Triton is missing", {}, ["torch none bfloat16"] * 2),
        ((7, 5), None, {}, ["torch none float16"] * 2),
        (
            (8, 9),
            None,
            {"failed_checks": {("8b", "triton"): "it failed"}},
            ["triton int8 bfloat16", "torch none bfloat16"],
        ),
    ],
)
def test_a_card_gets_the_back_end_and_the_dtype_that_it_can_run(
    checkpoints, monkeypatch, caplog, capability, missing, options, expected
):
    monkeypatch.setattr(machine, "capability", lambda _: capability)
    monkeypatch.setattr(cards, "missing_for_triton", lambda: missing)
    found = cards.cards_of(["cpu", "cuda:0"])
    layout = lay_out(checkpoints, [80], ModelSpec("1b", "1b", "auto"), "8b", cards=found, **options)
    specs = [placement.spec for placement in layout.placements]
    assert [f"{s.backend} {s.quantization} {s.dtype}" for s in specs] == expected
    assert ("Triton is missing" in caplog.text) == bool(missing)


def test_triton_takes_one_gpu_and_its_drafters_need_no_torchao(checkpoints, monkeypatch):
    monkeypatch.setattr("specrouter.backends.layout.find_spec", lambda _: None)
    able = dict.fromkeys(["cuda:0", "cuda:1"], cards.Card(obstacle=None))
    copy = ModelSpec("copy", "8b", "int4", from_target=True)
    small, _ = lay_out(checkpoints, [40], copy, "8b", cards=able).placements
    assert (small.spec.backend, small.held_bytes) == ("triton", pytest.approx(4.22 * GB, rel=0.01))
    failed = {"cards": able, "failed_checks": {("1b", "triton"): "it failed"}}
    small, _ = lay_out(checkpoints, [40], ModelSpec("1b", "1b", "int4"), "8b", **failed).placements
    assert (small.spec.backend, small.spec.quantization) == ("torch", "none")
    assert lay_out(checkpoints, [12, 12], "8b", cards=able).placements[0].spec.backend == "torch"
    with pytest.raises(SetupError, match="8b cannot run on Triton: it is spread over several"):
        lay_out(checkpoints, [12, 12], "8b", backend="triton", cards=able)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (None, "is missing. Install a C++20 compiler"),
        ("raise ImportError('no GLIBC_2.38')", "does not load (no GLIBC_2.38)"),
        ("import absent_library", "does not load (No module named 'absent_library')"),
    ],
)
@pytest.mark.parametrize("gpus", [[], [40]])
def test_a_start_without_the_extension_warns_once_with_the_remedy(
    checkpoints, tmp_path, monkeypatch, caplog, request, code, said, gpus
):
    def warnings_of_a_start():
        support.warn_if_missing.cache_clear()
        caplog.clear()
        for _ in range(2):
            lay_out(checkpoints, gpus, "1b", "8b")
        return [each.message for each in caplog.records if each.levelno == logging.WARNING]

    request.addfinalizer(support.warn_if_missing.cache_clear)
    assert warnings_of_a_start() == []
    if code:
        (tmp_path / "broken_core.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(support, "_CORE", "broken_core")
    [warning] = warnings_of_a_start()
    assert "several times slower" in warning and said in warning and "make reinstall" in warning


def test_what_triton_lacks_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(cards, "find_spec", lambda _: True)
    monkeypatch.setattr(cards.sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "install gcc" in cards.missing_for_triton()
    monkeypatch.setenv("CC", "cc")
    assert "Python.h" in cards.missing_for_triton()
    (tmp_path / "Python.h").touch()
    assert cards.missing_for_triton() is None


def test_kv_takes_what_the_fullest_gpu_has_left(checkpoints):
    pages = lay_out(checkpoints, [25], "1b", "8b").plan_kv(131072, None, False).pages
    weights, per_page = 2 * (8.03 + 1.236) * GB, 16 * 2 * 2 * 8 * (32 * 128 + 16 * 64)
    assert pages == pytest.approx(0.9 * (25 * GB - 2**31 - weights) / per_page, rel=0.01)


def test_a_pool_that_does_not_fit_names_the_device(checkpoints):
    with pytest.raises(SetupError, match=r"on cuda:0 the pool needs 18\.2 GB .* 12\.0 GB is free"):
        lay_out(checkpoints, [12], ModelSpec("8b", "8b", device="cuda")).plan_kv(4096, None, False)
    with pytest.raises(SetupError, match=r"on cuda:0 .* its KV cache 21\.5 GB"):
        lay_out(checkpoints, [25], "1b", "8b").plan_kv(131072, None, True)


def test_a_missing_device_is_named_with_those_there_are(checkpoints):
    with pytest.raises(SetupError, match="no device 'cuda:1' here; use cpu, cuda:0 or auto"):
        lay_out(checkpoints, [80], ModelSpec("8b", "8b", device="cuda:0,cuda:1"))


def test_a_spread_model_gets_layers_by_its_shares_and_everything_has_a_place(checkpoints):
    [placement] = lay_out(checkpoints, [14, 8], "8b").placements
    places = spread(placement)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(placement.source.config)
    check_device_map(model, places)
    second = [name for name, device in places.items() if device == "cuda:1"]
    assert second == [f"model.layers.{index}" for index in range(20, 32)]
    assert placement.shares["cuda:1"] == pytest.approx(12 * 0.218 / 8.03, abs=0.02)


def test_a_model_that_torch_cannot_roll_back_stays_on_the_cpu(tmp_path, caplog):
    sources = {
        n: Safetensors(str(tiny.save(tiny.family(n), tmp_path / n))) for n in ("lfm2", "olmo2")
    }
    placed = {name: lay_out(sources, [80], name).placements[0] for name in sources}
    assert [f"{p.spec.backend} {p.device}" for p in placed.values()] == [
        "native cpu",
        "torch cuda:0",
    ]
    assert "lfm2 runs on the CPU: on a GPU, " in caplog.text and "ShortConvolution" in caplog.text


@pytest.mark.parametrize(("backend", "expected"), [("auto", "native cpu"), ("torch", "torch mps")])
def test_a_mac_uses_its_gpu_only_when_torch_is_asked_for(checkpoints, backend, expected):
    pool, free = PoolSpec("pool", ModelSpec("8b", "8b")), {"cpu": 64 * GB, "mps": 48 * GB}
    [placement] = Layout(pool, checkpoints, free, backend).placements
    assert f"{placement.spec.backend} {placement.device}" == expected

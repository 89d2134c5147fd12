import shutil
import subprocess
import sys

import httpx
import huggingface_hub
import pytest

from specrouter import SetupError
from specrouter.backends.native.executor import NativeExecutor
from specrouter.backends.opening import open_pool
from specrouter.files import shipped
from specrouter.intake.checks import build_request
from specrouter.models import machine
from specrouter.models.families import llama
from specrouter.models.parts.attention import Rope
from specrouter.models.pool_file import ModelSpec, PoolSpec, choose_pool, read_pool
from tests import tiny
from tests.tiny import pool_of

FILE = '[target]\nmodel = "org/big@v2"\n\n[[drafters]]\nmodel = "org/é"\nquantization = "int8"\n'


def test_the_shipped_pools_have_their_promised_names_and_a_whole_target():
    for name, drafters, target in (
        (None, ["135m", "360m", "1.7b-int4"], "1.7b"),
        ("smollm2-small", ["135m"], "360m"),
    ):
        spec = choose_pool(name, None, ())
        assert [drafter.name for drafter in spec.drafters] == drafters
        assert (spec.target.name, spec.target.quantization) == (target, "none")


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n\r\n").encode(),
        FILE.replace("target", "Target").replace("model", "MODEL").replace("int8", "INT8").encode(),
    ],
)
def test_a_pool_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "mine.toml").write_bytes(data)
    spec = read_pool(tmp_path / "mine.toml")
    assert (spec.name, spec.target) == ("mine", ModelSpec("big", "org/big@v2"))
    assert spec.drafters == (ModelSpec("é", "org/é", "int8"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[target", "not valid TOML"),
        ("```toml\n" + FILE, "not valid TOML: .*line 1.*: '```toml'"),
        ("[target]\nmodel =\xa0'a'", r"line 2.*model =\\xa0'a'"),
        ("[target]\nmodel = \u201ca\u201d", r"line 2.*model = \\u201ca"),
        (FILE + 'name = ""', "line 7: name is empty"),
        ("", "there is no target"),
        ("[target]\nname = 'a'", "lacks model"),
        ("[[target]]\nmodel = 'a'", "line 1: target must be one table"),
        (FILE.replace("quantization", "quantisation"), "line 6: .* did you mean 'quantization'"),
        (
            FILE.replace("int8", "int3"),
            "line 6: quantization is 'int3'; use none, int8, int6, int4, auto",
        ),
        (FILE + "name = 'big'", "the name 'big' is taken"),
        (FILE + "name = 'ngram'", "the name 'ngram' is taken"),
        (FILE + "layers = 2", "line 7: layers needs from_target"),
        (FILE + "from_target = true", "takes its model from the target"),
        ("version = 2\n" + FILE, "format version 2"),
        ('version = "1"\n' + FILE, "line 1: version must be a whole number"),
        (FILE + "[[drafters]]\nquantization = 'int9'", "line 8: quantization is 'int9'"),
        ("drafters = [1]\n[target]\nmodel = 'a'", "drafters must be a list of tables"),
    ],
)
def test_a_broken_pool_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "pool.toml").write_text(text)
    with pytest.raises(SetupError, match=message):
        read_pool(tmp_path / "pool.toml")


def test_a_target_alone_gets_a_drafter_made_from_itself(folder):
    pool = pool_of(folder / "big")
    assert pool.kv_owners == {"big-int4": "big", "big": "big"}
    assert pool.models["big"].executor.weights.quantization == "none"


def test_models_are_ordered_by_the_weights_that_they_read(pool):
    assert list(pool.models) == ["big-int4", "far", "big-2-layers", "near", "twin", "big"]


@pytest.mark.parametrize("padded_is_target", [True, False])
def test_vocabularies_padded_to_different_sizes_work(folder, tmp_path, padded_is_target):
    model = tiny.model()
    model.resize_token_embeddings(320, mean_resizing=False)
    folders = [folder / "big", tiny.save(model, tmp_path / "padded")]
    pool = pool_of(*(folders[::-1] if padded_is_target else folders))
    off, on = tiny.Bench(pool).run(
        *(
            build_request(pool, "abc", max_tokens=60, seed=1, ignore_eos=True, speculation=choice)
            for choice in ("off", {"chain": list(pool.models)})
        )
    )
    assert on.token_ids == off.token_ids
    assert (max(on.token_ids) >= tiny.VOCABULARY) == padded_is_target
    assert on.metrics.chains.keys() == {tuple(pool.models)}


def test_too_little_memory_is_found_before_loading(folder, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 10**8)
    with pytest.raises(SetupError, match=r"not enough memory: .* 0\.1 GB is free"):
        pool_of(folder / "big")


def test_the_context_is_what_the_kv_memory_holds(folder):
    # Keys and values × layers × heads × (dim × bytes + a scale) × positions.
    page = 2 * 3 * 2 * (16 * 2 + 4) * 16
    assert pool_of(folder / "big", kv_memory=5 * page).context == 80
    with pytest.raises(SetupError, match="too small for 200 tokens"):
        pool_of(folder / "big", kv_memory=5 * page, max_model_len=200)
    with pytest.raises(SetupError, match="holds 512 tokens"):
        pool_of(folder / "big", max_model_len=513)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot read .* as a model"),
        ("model.safetensors", None, "has no model.safetensors, and pickled weights are never"),
        ("model.safetensors", "cut short", "is cut short, or is not safetensors"),
        ("config.json", '{"model_type": "own", "auto_map": {}}', "needs its own Python code"),
        ("tokenizer.json", None, "has no tokenizer"),
    ],
)
def test_a_broken_model_folder_names_the_cause(folder, tmp_path, name, content, message):
    broken = shutil.copytree(folder / "big", tmp_path / "big")
    (broken / name).unlink()
    if content:
        (broken / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        pool_of(broken)


def test_other_architectures_go_to_torch_unless_native_is_demanded(tmp_path):
    tiny.save(tiny.model("gpt_neox"), tmp_path)
    assert [model.executor.backend for model in pool_of(tmp_path).models.values()] == ["torch"]
    with pytest.raises(SetupError, match="its architecture is gpt_neox"):
        pool_of(tmp_path, backend="native")


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    def refuse(*_, **__):
        request = httpx.Request("GET", "http://localhost")
        raise huggingface_hub.errors.GatedRepoError(
            "401", response=httpx.Response(401, request=request)
        )

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(SetupError, match="org/big is gated; accept its licence and set HF_TOKEN"):
        pool_of("org/big")


def test_everything_runs_on_torch_when_the_extension_is_missing(folder):
    script = (
        "import sys; sys.modules.update(dict.fromkeys("
        "['specrouter.backends.native._core', 'fastapi', 'pydantic', 'llguidance']))\n"
        "from specrouter import SpecRouter\n"
        f"router = SpecRouter(target='{folder}/big', drafts=['{folder}/near'])\n"
        "print({m['backend'] for m in router.profile()['models']}, end=' ')\n"
        "print(len(router.generate('abc', max_tokens=9, ignore_eos=True).token_ids))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "{'torch'} 9\n", done.stderr


def test_a_native_model_that_fails_its_check_falls_back_to_torch(folder, monkeypatch, caplog):
    monkeypatch.setattr(llama, "rope_of", lambda *_: Rope((3.0,) * 8))
    assert pool_of(folder / "big").models["big"].executor.backend == "torch"
    assert "big failed its check on the native back end" in caplog.text
    with pytest.raises(SetupError, match="its logits there differ"):
        pool_of(folder / "big", backend="native")


@pytest.mark.parametrize("name", ["llama3", "gemma4_moe", "qwen3_5_moe"])
def test_an_int4_model_is_held_to_its_rounded_weights(tmp_path, monkeypatch, name):
    """Halved logits are 0.5 from stock's, as rounding to int4 alone can put a real model's."""
    spec = PoolSpec("p", ModelSpec("m", str(tiny.save(tiny.family(name), tmp_path)), "int4"))
    assert open_pool(spec, backend="native").models["m"].executor.backend == "native"
    forward = NativeExecutor.forward
    monkeypatch.setattr(NativeExecutor, "forward", lambda *given: forward(*given) / 2)
    with pytest.raises(SetupError, match="its logits there differ"):
        open_pool(spec, backend="native")


def test_every_shipped_pool_file_reads():
    names = {read_pool(path).name for path in shipped("chains").glob("*.toml")}
    assert names >= {"gpt2", "llama3-8b", "llama3-70b", "qwen3-8b"}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_nan_weights_are_named_and_stop_the_start_only_in_the_target(
    folder, tmp_path, backend, caplog
):
    broken = tiny.model()
    broken.model.layers[1].mlp.up_proj.weight.data[3, 4] = float("nan")
    tiny.save(broken, tmp_path / "broken")
    cause = "its tensor model.layers.1.mlp.up_proj.weight holds NaN"
    with pytest.raises(SetupError, match=cause):
        tiny.pool_of(tmp_path / "broken", backend=backend)
    pool = tiny.pool_of(folder / "big", tmp_path / "broken", folder / "near", backend=backend)
    assert list(pool.models) == ["near", "big"]
    assert f"Leaving out broken: {cause}" in caplog.text

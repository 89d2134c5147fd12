"""Heads draft what their references would, in any state of the engine, and change no token."""

import json
import random
import shutil
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specrouter.backends import layout
from specrouter.backends.cards import Card
from specrouter.backends.opening import open_pool
from specrouter.engine.policy import Policy, parse_speculation
from specrouter.errors import RequestError, SetupError
from specrouter.intake.checks import build_request
from specrouter.kv.transcript import Transcript
from specrouter.library import SpecRouter
from specrouter.models.arrays import NEVER
from specrouter.models.heads.dflash import DFlash
from specrouter.models.pool_file import ModelSpec, PoolSpec, read_pool
from specrouter.profiling.calibration import measure_latencies
from specrouter.speculation.driver import Call
from tests import heads, tiny
from tests.speculation.exactness import assert_identical

# Noise is shared, so at this temperature even a random head is often right.
HOT = {"temperature": 2.5, "ignore_eos": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return cache(lambda kind: heads.KINDS[kind](tmp_path_factory.mktemp("heads")))


def pool_of(made, *others, quantization="none", **options):
    """Its head is named `mtp` or `head`, and comes first."""
    target = ModelSpec("big", str(made.target))
    head = [ModelSpec("head", str(made.head), quantization)] * bool(made.head)
    kinds = {
        "copy": replace(target, name="copy", from_target=True),
        "int4": replace(target, name="int4", from_target=True, quantization="int4"),
        "half": replace(target, name="half", from_target=True, layers=2),
        "twin": replace(target, name="twin"),
    }
    spec = PoolSpec("pool", target, (*head, *(kinds.get(each, each) for each in others)))
    with mock.patch.dict(layout._INSTEAD["native"], auto=quantization):  # For `mtp`.
        return open_pool(spec, kv_memory=16 << 20, threads=1, **options)


def watch(pool, patch):
    """Gathers each text that the head drafts from, with what is known of it, and the logits."""
    [name], texts, seen, span = pool.heads, {}, [], Call.spans
    forward = pool.models[name].executor.forward

    def noted(call):
        made = span(call)
        texts[id(made[0].hidden)] = call.transcript.tokens[: call.end]
        return made

    def gathered(spans):
        logits, row = forward(spans), 0
        for each in spans:
            if each.wanted:
                row += each.wanted
                text = texts[id(each.hidden)]
                seen.append((text, min(each.hidden.known, len(text) - 1), logits[row - 1]))
        return logits

    patch.setattr(Call, "spans", noted)
    patch.setattr(pool.models[name].executor, "forward", gathered)
    return seen


def errors(reference, seen):
    """Relative to the spread of the logits."""
    found = []
    for text, known, logits in seen:
        with torch.no_grad():
            expected = reference(text, known).numpy()
        known_tokens = expected != NEVER
        expected[~known_tokens] = expected[known_tokens].min() - 30
        found.append(np.abs(logits - expected).max() / expected[known_tokens].std())
    return np.array(found)


def assert_drafts_as(reference, seen):
    """Rounding may tip a choice of experts or of clusters now and then."""
    found = errors(reference, random.Random(0).sample(seen, 12))
    assert np.sort(found)[-2] < 0.05, found


@pytest.mark.parametrize("kind", heads.KINDS)
def test_drafts_are_the_references_through_preemption_prefix_hits_and_new_chains(
    made, kind, monkeypatch
):
    pool, rng = pool_of(made(kind), "copy", "twin"), random.Random(0)
    [head], seen, bench = pool.heads, watch(pool, monkeypatch), tiny.Bench(pool, pages=12)
    batch = [([*range(2, 50), 50 + i], HOT | {"max_tokens": 40, "seed": i}, None) for i in range(4)]

    def repin():
        chain = [name for name in pool.models if name == "big" or rng.random() < 0.6]
        lengths = [rng.randint(1, 5) for _ in chain[1:]]
        pin = {"chain": chain, "lengths": rng.choice([lengths, None])}
        bench.scheduler.policy = Policy(parse_speculation(pin, pool))

    assert_identical(pool, batch, bench, repin)
    assert bench.scheduler.queue.preemptions > 0
    assert bench.profile.pairs[head, "copy", 1.5].acceptance.value > 0.2
    assert not any(bench.scheduler.failures._strikes.values())
    assert_drafts_as(made(kind).reference, seen)
    assert_drafts_as(made(kind).reference, [e for e in seen if len(e[0]) > e[1] + 1])


@pytest.mark.parametrize("kind", heads.KINDS)
def test_drafts_are_the_references_on_torch(made, kind, monkeypatch):
    pool = pool_of(made(kind), backend="torch")
    seen, pin = watch(pool, monkeypatch), {"chain": [*pool.heads, "big"], "lengths": [3]}
    batch = [([*range(2, 22), 50 + i], HOT | {"max_tokens": 12, "seed": i}, pin) for i in range(2)]
    assert_identical(pool, batch, tiny.Bench(pool))
    assert {model.executor.backend for model in pool.models.values()} == {"torch"}
    assert_drafts_as(made(kind).reference, seen)


def test_a_head_on_torch_knows_that_granites_table_does_not_scale_its_rows(tmp_path, monkeypatch):
    made = heads.speculators_dflash(tmp_path, False, "granite3")
    pool = pool_of(made, backend="torch")
    seen, pin = watch(pool, monkeypatch), {"chain": ["head", "big"], "lengths": [3]}
    tiny.Bench(pool).run(build_request(pool, "abc", max_tokens=8, speculation=pin, seed=0, **HOT))
    assert errors(made.reference, seen).max() < 0.05


def test_dflash_fills_one_block_for_each_draft_and_none_while_it_catches_up(made, monkeypatch):
    pool, filled, fill = pool_of(made("dflash")), [], DFlash._fill
    monkeypatch.setattr(DFlash, "_fill", lambda *given: filled.append(1) or fill(*given))
    bench, pin = tiny.Bench(pool), {"chain": ["head", "big"], "lengths": [4]}
    [output] = bench.run(build_request(pool, "abc" * 50, max_tokens=30, speculation=pin, **HOT))
    assert len(filled) == output.metrics.accepted.total() < len(bench.rows("head"))
    del filled[:]
    measure_latencies(pool)
    assert len(filled) == 1


def test_the_comparison_catches_states_from_the_wrong_position(made, monkeypatch):
    pool, reference = pool_of(made("eagle3")), made("eagle3").reference
    seen, pin = watch(pool, monkeypatch), {"chain": ["head", "big"], "lengths": [2]}
    tiny.Bench(pool).run(build_request(pool, "abc", max_tokens=6, speculation=pin, **HOT))
    assert errors(reference, [(text, known - 1, row) for text, known, row in seen]).min() > 0.3


@pytest.mark.parametrize("kind", ["eagle3", "assistant"])
def test_a_branch_that_is_followed_brings_its_states(made, kind, monkeypatch):
    pool, followed, follow = pool_of(made(kind)), [], Transcript.follow

    def noted(transcript, *branch):
        follow(transcript, *branch)
        followed.append(len(transcript.tokens))

    monkeypatch.setattr(Transcript, "follow", noted)
    seen, sampling = watch(pool, monkeypatch), HOT | {"max_tokens": 80, "seed": 0}
    assert_identical(pool, [("abc", sampling, {"chain": ["head", "big"]})], tiny.Bench(pool))
    after = [each for each in seen if each[1] in followed][:12]
    assert len(followed) > 3 and np.median(errors(made(kind).reference, after)) < 0.05


def test_a_long_prompt_in_chunks_leaves_all_its_states(made, monkeypatch):
    pool = pool_of(made("mtp"))
    seen, bench = watch(pool, monkeypatch), tiny.Bench(pool)
    bench.profile.excerpt_loss("mtp").value = 1  # So that it reads the whole prompt.
    prompt, pin = random.Random(0).choices(range(258), k=400), {"chain": ["mtp", "big"]}
    assert_identical(pool, [(prompt, HOT | {"max_tokens": 8, "seed": 0}, pin)], bench)
    assert max(bench.rows("big")) < 400
    assert errors(made("mtp").reference, seen[:2]).max() < 0.05


@pytest.mark.parametrize("kind", ["mtp", "medusa", "assistant"])
def test_a_head_is_probed_and_planned_but_only_at_the_start_of_a_chain(made, kind, monkeypatch):
    pool = pool_of(made(kind), "int4", quantization="int6")
    [head], bench = pool.heads, tiny.Bench(pool)
    assert_identical(pool, [("abc", HOT | {"max_tokens": 40, "seed": 0}, "auto")], bench)
    chains = bench.scheduler.assigner.planner.chains
    assert {c for c in chains if head in c} == {(head, "big"), (head, "int4", "big")}
    with pytest.raises(RequestError, match=f"can have {head} only at the start"):
        parse_speculation({"chain": ["ngram", head, "big"]}, pool)

    bench.profile.pairs.clear()
    seen, prober = watch(pool, monkeypatch), bench.scheduler.prober
    while prober.is_due(idle=True):
        prober.advance(idle=True)
    assert {pair[1] for pair in bench.profile.pairs if pair[0] == head} == {"int4", "big"}
    assert 0.2 < bench.profile.pairs[head, "big", 1.5].acceptance.value < 0.9
    assert np.median(errors(made(kind).reference, seen)) < 0.6  # It is rounded to six bits.
    assert {len(text) - 1 - known for text, known, _ in seen} >= {0, 1, 2}  # Its own guesses too.
    bench.assert_no_leak()


@pytest.mark.parametrize("kind", ["eagle3", "assistant"])
def test_a_head_drafts_below_another_tokenizer_or_a_few_layers_and_under_a_grammar(
    made, kind, tmp_path, monkeypatch
):
    foreign = tiny.save(tiny.model(), tmp_path, tiny.tokenizer(reverse=True))
    pool = pool_of(made(kind), "half", ModelSpec("foreign", str(foreign)))
    seen, bench = watch(pool, monkeypatch), tiny.Bench(pool)
    plain = HOT | {"max_tokens": 25, "seed": 0}
    bound = {"temperature": 2.5, "seed": 0, "guided_regex": "([a-z]{3}, and ){4}"}
    batch = [
        ("abc", sampling, {"chain": ["head", *level, "big"], "lengths": [4] * (1 + len(level))})
        for sampling, level in ((plain, ["foreign"]), (plain, ["half"]), (bound, []))
    ]
    assert_identical(pool, batch, bench)
    assert not any(bench.scheduler.failures._strikes.values())
    assert {("head", "foreign"), ("head", "half")} <= {pair[:2] for pair in bench.profile.pairs}
    assert_drafts_as(made(kind).reference, seen)


def test_medusa_proposes_no_more_tokens_than_it_has_heads(made):
    pool, pin = pool_of(made("medusa")), {"chain": ["head", "big"], "lengths": [8]}
    bench = tiny.Bench(pool)
    bench.run(build_request(pool, "a", max_tokens=20, speculation=pin, **HOT))
    assert max(bench.rows("big")) == 4


def test_a_checkpoints_own_head_needs_no_set_up_and_a_pool_file_may_name_one(made, tmp_path):
    assert list(tiny.pool_of(made("mtp").target).models) == ["mtp", "target-int4", "target"]
    eagle = made("eagle3")
    text = f'[target]\nmodel = "{eagle.target}"\n[[drafters]]\nname = "e"\nmodel = "{eagle.head}"'
    (tmp_path / "pool.toml").write_text(text)
    assert read_pool(tmp_path / "pool.toml").drafters[0].name == "e"
    with SpecRouter(tmp_path / "pool.toml") as router:
        on, off = (
            router.generate("abc", max_tokens=20, seed=0, speculation=each, **HOT)
            for each in ({"chain": ["e", "target"]}, "off")
        )
    assert on.token_ids == off.token_ids and on.metrics.drafted > 0


def test_a_head_that_fails_drops_out_and_the_request_goes_on(made, monkeypatch, caplog):
    pool = pool_of(made("eagle3"), "int4")
    executor, passes = pool.models["head"].executor, iter(range(4))
    forward = executor.forward
    monkeypatch.setattr(executor, "forward", lambda s: forward(s) + next(passes, np.nan))
    pin = {"chain": ["head", "int4", "big"], "lengths": [2, 4]}
    assert_identical(pool, [("abc", HOT | {"max_tokens": 30, "seed": 0}, pin)], tiny.Bench(pool))
    assert caplog.text.count("Drafter head drops out") == 1


def altered(folder, copy, config=None, tensors=lambda each: each):
    shutil.copytree(folder, copy)
    written = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(written | (config or {})))
    for file in copy.glob("*.safetensors"):
        save_file(tensors(load_file(file)), file)
    return copy


@pytest.mark.parametrize(
    ("kind", "config", "tensors", "cause"),
    [
        ("eagle3", {"hidden_size": 128}, {}, "does not fit .* width is 128, not 64"),
        ("eagle3", {"vocab_size": 999}, {}, "vocabulary is 999, not 258"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}}, {}, "over 9"),
        ("eagle3", {"num_hidden_layers": 2}, {}, "must have one layer"),
        ("eagle3", {}, {"fc.weight": torch.ones(64, 64)}, "does not match its config"),
        ("eagle3", {}, {"d2t": torch.full((200,), 100)}, "does not match its config"),
        ("speculators' dflash", {"aux_hidden_state_layer_ids": [1, 4]}, {}, "before its norm"),
        ("speculators' dflash", {"aux_hidden_state_layer_ids": [1, 7]}, {}, "at least 7, not 4"),
        ("speculators' dflash", {"mask_token_id": None}, {}, "lacks 'mask_token_id'"),
        ("speculators' dflash", {"speculators_model_type": "dspark"}, {}, "a 'dspark' head, which"),
        ("medusa", {}, {"0.0.linear.weight": torch.ones(32, 32)}, "width is 32, not 64"),
        ("medusa", {}, {"0.1.weight": torch.ones(99, 64)}, "vocabulary is 99"),
        ("assistant", {"backbone_hidden_size": 96}, {}, "width is 96, not 64"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_in_a_line(
    made, tmp_path, kind, config, tensors, cause
):
    head = altered(made(kind).head, tmp_path / "head", config, lambda stored: stored | tensors)
    with pytest.raises(SetupError, match=cause) as refusal:
        tiny.pool_of(made(kind).target, head)
    assert "\n" not in str(refusal.value)


def test_a_head_is_refused_as_a_target_on_another_family_and_when_pickled(made, tmp_path):
    with pytest.raises(SetupError, match="is a head; give it as --draft"):
        tiny.pool_of(made("eagle3").head)
    with pytest.raises(SetupError, match="family is gemma4, not llama"):
        tiny.pool_of(made("medusa").target, made("assistant").head)
    shutil.copy(made("medusa").head / "config.json", tmp_path)
    with pytest.raises(SetupError, match="pickled weights are never loaded"):
        tiny.pool_of(made("medusa").target, tmp_path)


@pytest.mark.parametrize("value", [torch.ones(64, 64), torch.full((64, 128), torch.nan)])
def test_a_checkpoints_own_head_is_left_out_if_it_is_broken(made, tmp_path, caplog, value):
    change = {"mtp.fc.weight": value}
    target = altered(
        made("mtp").target, tmp_path / "target", tensors=lambda stored: stored | change
    )
    assert list(tiny.pool_of(target).models) == ["target-int4", "target"]
    assert "Leaving out mtp: " in caplog.text


def test_a_head_is_left_out_beside_a_target_on_triton(made, caplog):
    pool = pool_of(made("medusa"))
    sources = {m.placement.spec.model: m.placement.source for m in pool.models.values()}
    free = {"cpu": 1 << 35, "cuda:0": 1 << 35}
    laid = layout.Layout(pool.spec, sources, free, cards={"cuda:0": Card(obstacle=None)})
    assert [(p.spec.name, p.spec.backend) for p in laid.placements] == [("big", "triton")]
    assert "Leaving out head: heads do not run beside a target on Triton" in caplog.text

"""The sampling kernels against numpy, and chains that use them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specrouter.backends.opening import open_pool
from specrouter.engine.request import Speculation
from specrouter.intake.checks import build_request
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.sampling import dispatch
from specrouter.sampling.draws import Chooser, Draw, Scoring, draw_all, rows_of
from specrouter.sampling.fused import drawing, launches, trial
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.rules import Classical, SharedNoise
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from tests import tiny
from tests.gpu.executors import DEVICE, GPU, recorder

HOST = np.random.default_rng(1).normal(0, 1.5, (4, 300)).astype(np.float32)
LOGITS = torch.tensor(HOST, device=DEVICE)
LIKELY = np.argsort(-HOST[0]).tolist()
TOKENS = [LIKELY[0], LIKELY[2], LIKELY[1], LIKELY[2], 7]


@pytest.fixture
def three_blocks(monkeypatch):
    monkeypatch.setattr(launches, "_BLOCK", 128)


def draw(sampling, rows=1, logprobs=None, **options):
    chooser = Chooser(
        Sampler(sampling, 2, frozenset(LIKELY[3:5])), SharedNoise(sampling, 5), logprobs
    )
    return Draw(chooser, TOKENS, rows_of(TOKENS, rows), **options)


def fused(*wishes, logits=LOGITS):
    return drawing.Drawing(wishes, logits).fetch()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0, presence_penalty=1, frequency_penalty=0.3, repetition_penalty=1.4),
        Sampling(0.7, logit_bias={LIKELY[0]: -100, 299: 2.5}, min_tokens=4, min_p=0.1),
        Sampling(1.3, top_k=9),
        Sampling(0.8, top_k=30, top_p=0.7),
    ],
    ids=["penalties", "biases and masks", "top-k", "top-p"],
)
def test_scores_and_noise_match_numpy(three_blocks, sampling):
    wish, table = draw(sampling), drawing.Table(300)
    sampler, rule, [row] = wish.chooser.sampler, wish.chooser.rule, wish.rows
    expected = rule.leads(sampler.scores(HOST[:1], TOKENS, [row]), [5])[0]
    expected = expected / (sampling.temperature or 1)
    count = min(22, int(np.isfinite(expected).sum()) + 1)  # One more than the filters keep.
    table.lines.append(table.describe(0, count, sampler, TOKENS, row, rule.key(5)))
    values, tokens = launches.choose(table, LOGITS)[0, 3:].view(-1, 2).T.cpu().numpy()
    order = np.argsort(-expected)[:count]
    np.testing.assert_allclose(values, expected[order], atol=1e-4)
    assert tokens[np.isfinite(values)].tolist() == order[np.isfinite(values)].tolist()


def test_ties_are_all_kept_and_the_lower_token_wins_one(three_blocks):
    logits, table = torch.zeros((1, 300), device=DEVICE), drawing.Table(300)
    logits[0, [290, 140, 150]] = 1
    table.lines += [drawing.Line(0, 4, top_k=2, temperature=1), drawing.Line(0, 4)]
    filtered, greedy = launches.choose(table, logits)[:, 3:].view(2, -1, 2).tolist()
    assert sorted(token for value, token in filtered if value > -np.inf) == [140, 150, 290]
    assert [token for _, token in greedy] == [140, 150, 290, 0]


def test_a_pass_gets_numpys_answers_and_each_the_bits_that_it_gets_alone(three_blocks):
    def wishes(logits):
        below = [Proposal(0, 1.0, logits[3]), Proposal(0, 1.0)]
        return [
            (draw(Sampling(0.9), 2, drafting=True, below=below, measure=True), range(2)),
            (draw(Sampling(0), logprobs=3, below=below[:1], measure=True), range(2, 3)),
            (Scoring([5, 299], 0), range(2, 4)),
            (draw(Sampling(2, top_p=0.3), logprobs=0), range(1, 2)),
        ]

    ours = fused(*wishes(LOGITS))
    expected = draw_all([(wish, HOST[rows]) for wish, rows in wishes(HOST)], HOST)
    np.testing.assert_allclose(trial._numbers(ours), trial._numbers(expected), atol=2e-3)
    for a, b in zip(ours[0], expected[0], strict=True):
        np.testing.assert_allclose(a.runners_up, b.runners_up, atol=2e-3)
    assert any(proposal.runners_up for proposal in ours[0])
    [greedy] = ours[1]
    assert greedy.logprob.top[0] == (greedy.token, greedy.logprob.value)
    for wish, together in zip(wishes(LOGITS)[:3], ours, strict=False):
        assert trial._numbers(fused(wish)) == trial._numbers([together])


def test_a_failure_falls_on_one_wish():
    logits = LOGITS.clone()
    logits[1, 200], logits[2] = torch.nan, torch.nan
    failing = draw(Sampling())
    failing.chooser.sampler.constraint = SimpleNamespace(allowed=lambda *_: 1 / 0)
    wishes = [(draw(Sampling()), range(row, row + 1)) for row in range(3)]
    made = drawing.Drawing([(failing, range(1)), *wishes], logits)
    kinds = [type(answer) for answer in made.fetch()]
    assert kinds == [ZeroDivisionError, list, FloatingPointError, FloatingPointError]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    model = tiny.model(num_hidden_layers=1, max_position_embeddings=24)
    big = str(tiny.save(model, folder / "big"))
    small = str(tiny.save(tiny.blurred(model, 0.03, 1), folder / "small"))
    drafters = ModelSpec("small", small, "int4"), ModelSpec("copy", big, "int8", from_target=True)
    opened = open_pool(PoolSpec("pool", ModelSpec("big", big), drafters), backend="triton")
    if not GPU:
        opened.models["small"].executor.record(recorder())
    return opened


def requests_of(pool, chain, *lengths):
    settings = {"max_tokens": 6, "ignore_eos": True, "logprobs": 1}
    return [
        build_request(
            pool,
            [9, 8, 7 + n],
            seed=n,
            temperature=n,
            speculation={"chain": chain, "lengths": chain_lengths},
            **settings,
        )
        for n, chain_lengths in enumerate(lengths)
    ]


def test_tokens_and_logprobs_are_the_same_through_a_chain_in_a_batch_and_alone(pool):
    requests = requests_of(pool, ["small", "copy", "big"], [2, 4], [3, 4])
    together = tiny.Bench(pool).run(*requests)
    assert pool.promise == "bitwise"
    assert all(sum(n * c for n, c in output.metrics.accepted.items()) for output in together)
    [alone] = tiny.Bench(pool).run(replace(requests[1], speculation=Speculation(("big",))))
    assert (alone.token_ids, alone.logprobs) == (together[1].token_ids, together[1].logprobs)
    model, prompt = tiny.model(num_hidden_layers=1), torch.tensor([requests[0].prompt])
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert together[0].token_ids == expected[0, 3:].tolist()


def test_the_classical_rule_is_drawn_beside_the_others(pool):
    logits, classical = LOGITS[:, :258], draw(Sampling(top_k=1))
    classical.chooser.rule = Classical(0)
    wishes = [(classical, range(1)), (draw(Sampling(0)), range(1, 2))]
    answers = dispatch.draw_pass(wishes, logits, pool.models["big"])
    assert [proposal.token for [proposal] in answers] == logits[:2].argmax(-1).tolist()


def test_sampling_that_fails_its_check_is_left_to_torch_and_lowers_the_promise(
    pool, monkeypatch, caplog
):
    choose = launches.choose
    monkeypatch.setattr(launches, "choose", lambda table, logits: choose(table, logits.flip(1)))
    monkeypatch.setattr(dispatch, "kernels_work", trial.cache(trial.kernels_work.__wrapped__))
    for model in pool.models.values():
        monkeypatch.setattr(model.executor, "promise", "bitwise")
    [output] = tiny.Bench(pool).run(build_request(pool, [9], max_tokens=1, temperature=0))
    assert "runs without its kernels: their draws differ" in caplog.text
    assert pool.promise == "up to rounding"
    model = tiny.model(num_hidden_layers=1)
    assert output.token_ids == [model(torch.tensor([[9]])).logits.argmax().item()]

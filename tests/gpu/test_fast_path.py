"""The transformers back end on a GPU: its attention kernel, its graphs and its waits."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from specrouter.backends.opening import open_pool
from specrouter.backends.triton.kernels import attention
from specrouter.engine.request import Speculation
from specrouter.intake.checks import build_request
from specrouter.models.arrays import to_host
from specrouter.models.executor import Span
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.sampling import dispatch
from tests import tiny

GPU = torch.cuda.is_available()
TOKENS = np.random.default_rng(0).integers(tiny.VOCABULARY, size=90).tolist()
PAGES = [5, 1, 3, 8, 2, 7]


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    """The interpreter's time goes by their number, and the kernel has tests of its own."""
    if not GPU:
        monkeypatch.setattr(attention, "_MERGED", 1 << 13)
        monkeypatch.setattr(attention, "_TILES", 2)


def fast_pool(*folders, **options):
    """On the CPU a "graph" runs its pass again, on the batch object that it was recorded with."""
    pool = tiny.pool_of(*folders, backend="torch", **options)
    for model in pool.models.values():
        if not GPU:
            model.executor.accelerate(lambda run: run)
        assert model.executor.attend.__name__ == "attend_in_tiles"
    return pool


@pytest.mark.parametrize("name", ["llama3", "qwen2", "gemma2", "gpt2", "gpt_oss"])
def test_the_kernel_and_graphs_give_transformers_logits(tmp_path, name):
    model = tiny.family(name, num_hidden_layers=2, max_position_embeddings=96)
    executor = fast_pool(tiny.save(model, tmp_path / "m")).models["m"].executor
    assert executor.graphs or name == "gpt_oss"  # Its experts are chosen on the host.
    for layer in (executor.memory.global_.layers | executor.memory.local.layers).values():
        with torch.inference_mode():
            layer.fill_(torch.nan)  # What was never written must never be read.
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    other = model(torch.tensor([[*TOKENS[:85], 7]])).logits[0, -1:].detach().numpy()
    mate = tiny.span(TOKENS[::-1], 0, 2, [0], 0)
    branch = Span([7], [85], [4 * 16 + 5], [*PAGES[:5], 4], 1, fork=PAGES[5])
    for spans, rows in (
        ([mate, tiny.span(TOKENS, 0, 80, PAGES)], expected[:80]),
        ([tiny.span(TOKENS, 80, 81, PAGES)], expected[80:81]),
        ([mate, tiny.span(TOKENS, 81, 89, PAGES, 6), branch], [*expected[83:89], *other]),
        ([tiny.span(TOKENS, 87, 90, PAGES)], expected[87:]),
    ):
        np.testing.assert_allclose(to_host([executor.forward(spans)])[0], rows, atol=1e-3)


def test_a_span_with_a_reach_sees_the_first_page_and_its_latest_positions(tmp_path):
    model = tiny.family("llama3", num_hidden_layers=1)
    pool = tiny.pool_of(tiny.save(model, tmp_path / "m"), backend="torch")
    age = torch.arange(90)[:, None] - torch.arange(90)
    visible = (age >= 0) & ((age < 20) | (torch.arange(90) < 16))
    mask = torch.where(visible, 0, -torch.inf)[None, None]
    expected = model(torch.tensor([TOKENS]), attention_mask=mask).logits[0].detach().numpy()
    for start, end in ((0, 60), (60, 89), (89, 90)):
        span = tiny.span(TOKENS, start, end, PAGES)._replace(reach=20)
        [ours] = to_host([pool.models["m"].forward([span])])
        np.testing.assert_allclose(ours, expected[start:end], atol=1e-3)


def test_a_chain_through_graphs_gives_what_generate_gives(tmp_path):
    model = tiny.model(num_hidden_layers=1, max_position_embeddings=64)
    draft = tiny.save(tiny.blurred(model, 0.05, 1), tmp_path / "draft")
    pool = fast_pool(tiny.save(model, tmp_path / "big"), draft)
    settings = {"max_tokens": 12, "temperature": 0, "speculation": {"chain": ["draft", "big"]}}
    prompts = [TOKENS[:9], TOKENS[20:33]]
    outputs = tiny.Bench(pool).run(*(build_request(pool, p, **settings) for p in prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert output.token_ids == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("fault", ["stale", "raises"])
def test_a_graph_that_differs_from_eager_is_dropped_with_a_warning(tmp_path, caplog, fault):
    def record(run):
        logits = run()
        return (lambda: logits) if fault == "stale" else 1 / 0

    folder = tiny.save(tiny.model(num_hidden_layers=1, max_position_embeddings=64), tmp_path / "m")
    executor = tiny.pool_of(folder, backend="torch").models["m"].executor
    executor.graphs = None
    with caplog.at_level(logging.WARNING):
        executor.accelerate(record)
    assert "m runs without CUDA graphs" in caplog.text
    assert executor.graphs is None


@pytest.mark.parametrize("rule", ["shared-noise", "classical"])
def test_a_pass_is_waited_for_once_whatever_the_batch_samples(tmp_path, monkeypatch, rule):
    model = tiny.model()
    folders = [tiny.save(tiny.blurred(model, 0.05 * i, i), tmp_path / str(i)) for i in range(3)]
    target, *drafters = (ModelSpec(folder.name, str(folder)) for folder in folders)
    pool = open_pool(PoolSpec("pool", target, tuple(drafters), rule), backend="torch")
    monkeypatch.setattr(dispatch, "kernels_work", lambda *_: False)  # As if they had failed.
    waits, inside = [], []

    class Watched(torch.Tensor):
        """Logits that count each time that the host reads anything made from them."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            reads = (
                "item",
                "tolist",
                "cpu",
                "nonzero",
                "__bool__",
                "__int__",
                "__float__",
                "__index__",
            )
            if function.__name__ in reads:
                waits.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    for each in pool.models.values():
        each.executor.forward = lambda spans, run=each.executor.forward: (
            inside.append(1) or torch.as_tensor(run(spans)).as_subclass(Watched)
        )
    settings = {
        "max_tokens": 20,
        "top_p": 0.9,
        "top_k": 40,
        "repetition_penalty": 1.2,
        "logprobs": 2,
    }
    requests = [
        build_request(pool, TOKENS[:n], seed=n, speculation={"chain": ["1", "2", "0"]}, **settings)
        for n in (5, 9, 30)
    ]
    outputs = tiny.Bench(pool).run(*requests)
    assert all(output.metrics.drafted for output in outputs)
    assert waits == ["cpu"] * len(inside)
    if rule == "shared-noise":
        alone = tiny.Bench(pool).run(
            *(replace(r, speculation=Speculation(("0",))) for r in requests)
        )
        assert [o.token_ids for o in outputs] == [o.token_ids for o in alone]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_target_spread_over_two_gpus_gives_what_generate_gives(tmp_path):
    model = tiny.model(num_hidden_layers=12)
    spec = ModelSpec("m", str(tiny.save(model, tmp_path)), device="cuda:0,cuda:1")
    pool = open_pool(PoolSpec("pool", spec))
    [output] = tiny.Bench(pool).run(build_request(pool, TOKENS, max_tokens=12, temperature=0))
    expected = model.generate(torch.tensor([TOKENS]), max_new_tokens=12, do_sample=False)
    assert output.token_ids == expected[0, len(TOKENS) :].tolist()

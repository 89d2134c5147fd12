"""What each kind of drafter drafts, and has accepted, at pinned lengths.

Verification hides a drafter's bugs: the answer stays right and only comes more slowly. These counts
show them. They were recorded with the portable kernels, which round alike on every CPU.
"""

import pytest

from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.models.pool_file import ModelSpec, PoolSpec, read_pool
from tests import heads, tiny

OPTIONS = {"threads": 1, "instruction_set": "portable", "kv_memory": 16 << 20}
PROMPT = "the cat sat on the mat, and the cat sat on the hat, and the cat"


def counts(pool, chains, **settings):
    """For each chain, the drafted and accepted tokens of two requests that run together."""
    settings = {"max_tokens": 48, "temperature": 0.5, "ignore_eos": True} | settings

    def requests(speculation):
        return [
            build_request(pool, PROMPT[seed:], seed=seed, speculation=speculation, **settings)
            for seed in (0, 1)
        ]

    found = {}
    for chain in chains:
        levels, bench = [*chain.split(), "big"], tiny.Bench(pool)
        pin = {"chain": levels, "lengths": [2, 3, 4][1 - len(levels) :]}
        if levels[0] == "archive":
            bench.run(*requests({"chain": ["ngram", "big"]}))
        reports = [output.metrics.report() for output in bench.run(*requests(pin))]
        keys = ("num_draft_tokens", "num_accepted_draft_tokens")
        found[chain] = tuple(sum(report[key] for report in reports) for key in keys)
    return found


def test_models_and_lookups(folder):
    pool = open_pool(read_pool(folder / "tiny.toml"), **OPTIONS)
    expected = {
        "far": (172, 48),
        "big-int4": (135, 59),
        "big-2-layers": (216, 37),
        "archive": (74, 74),
        "ngram far near": (116, 64),
        "far big-2-layers": (216, 37),
    }
    assert counts(pool, expected) == expected
    expected = {"ngram": (85, 70), "prediction": (87, 70), "far": (82, 72)}
    regex = {"guided_regex": "(cat|mat|hat) ((on|and) the (cat|mat|hat) ){9}", "ignore_eos": False}
    assert counts(pool, expected, prediction="cat on the mat and the hat", **regex) == expected


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma3", {"near": (84, 73), "far big-2-layers": (136, 59)}),
        ("qwen3_5", {"near": (170, 50), "far big-2-layers": (211, 40)}),
    ],
)
def test_sliding_windows_and_recurrent_layers(tmp_path, family, expected):
    folder = tiny.write_pools(tmp_path, tiny.family(family))
    assert counts(open_pool(read_pool(folder / "tiny.toml"), **OPTIONS), expected) == expected


def test_another_tokenizer(tmp_path):
    pool = tiny.pool_of(*tiny.write_foreign_pool(tmp_path), **OPTIONS)
    expected = {"plain": (182, 46), "windowed": (186, 45), "ngram plain recurrent": (194, 43)}
    assert counts(pool, expected, temperature=2.5) == expected


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("mtp", {"mtp": (129, 60), "mtp copy": (74, 74)}),
        ("eagle3", {"head": (170, 49), "head copy": (74, 74)}),
        ("medusa", {"head": (120, 52), "head copy": (74, 74)}),
        ("assistant", {"head": (128, 61), "head copy": (74, 74)}),
    ],
)
def test_heads(tmp_path, kind, expected):
    made = heads.KINDS[kind](tmp_path)
    drafters = [ModelSpec("head", str(made.head))] if made.head else []
    drafters.append(ModelSpec("copy", str(made.target), from_target=True))
    spec = PoolSpec("pool", ModelSpec("big", str(made.target)), tuple(drafters))
    assert counts(open_pool(spec, **OPTIONS), expected, temperature=2.5) == expected

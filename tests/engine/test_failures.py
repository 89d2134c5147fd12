"""A fault in the work on one request, at any of its calls, never reaches the engine or another."""

from dataclasses import replace
from itertools import count

import pytest

from specrouter import EngineError
from specrouter.chat.parser import FormatParser
from specrouter.intake.checks import build_request
from specrouter.sampling.grammar import Constraint
from tests import tiny

CHAT = [{"role": "user", "content": "abcd abcd"}]
FOREIGN = {"speculation": {"chain": ["plain", "big"], "lengths": [2]}}
GRAMMAR = {"guided_regex": "(ab[c-f]){9}", "speculation": {"chain": ["ngram", "big"]}}
STOP = {"stop": ["zz"], "speculation": "off"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return tiny.pool_of(*tiny.write_foreign_pool(tmp_path_factory.mktemp("mixed"))[:2], threads=1)


def ask(pool, prompt=CHAT, **settings):
    defaults = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    return build_request(pool, prompt, **defaults | settings)


def outcomes(pool, owner, name, settings, lasting=False):
    """Of a request in which the method fails at its first call, then at its second, and so on."""
    method, other = getattr(owner, name), ask(pool, "xyz", speculation="off")
    expected, untouched = tiny.Bench(pool).run(ask(pool, **settings), other)
    for failing in count():
        calls, bench, request = count(), tiny.Bench(pool), ask(pool, **settings)

        def broken(*arguments, calls=calls, failing=failing):
            call = next(calls)
            return 1 / 0 if call == failing or (lasting and call > failing) else method(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, broken)
            bench.add(request, other := replace(other))
            bench.finish()
        if next(calls) <= failing:
            return
        assert bench.output(other).token_ids == untouched.token_ids
        bench.assert_no_leak()
        if isinstance(last := bench.heard[request][-1], EngineError):
            assert "division by zero" in str(last)
            yield "failed"
        else:
            assert bench.output(request).token_ids == expected.token_ids
            yield "answered"


def test_a_drafter_that_cannot_read_the_prompt_drops_out(mixed):
    assert list(outcomes(mixed, mixed.bridges["plain"], "prompt", FOREIGN, True)) == ["answered"]


@pytest.mark.parametrize("lasting", [False, True])
def test_a_fault_in_retokenising_the_answer(mixed, lasting):
    assert "answered" in list(outcomes(mixed, mixed.bridges["plain"], "pieces", FOREIGN, lasting))


@pytest.mark.parametrize("name", ["__init__", "allowed", "forced", "trim", "commit"])
def test_a_fault_in_a_grammar(mixed, name):
    assert set(outcomes(mixed, Constraint, name, GRAMMAR)) == {"failed"}


@pytest.mark.parametrize("max_tokens", [0, 6])
@pytest.mark.parametrize("name", ["__init__", "feed"])
def test_a_fault_in_the_chat_parser(mixed, name, max_tokens):
    settings = STOP | {"max_tokens": max_tokens}
    assert set(outcomes(mixed, FormatParser, name, settings)) == {"failed"}

"""Drafters with another tokenizer."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specrouter.backends.opening import open_pool
from specrouter.errors import SetupError
from specrouter.intake.checks import build_request
from specrouter.kv.transcript import Transcript
from specrouter.models import tokenizer as ours
from specrouter.models.pool_file import read_pool
from specrouter.models.turns import Turns
from specrouter.profiling.probe import compare
from specrouter.sampling.proposal import Proposal
from specrouter.speculation import driver
from tests import tiny
from tests.speculation.exactness import assert_identical, prompts, samplings


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return tiny.pool_of(*tiny.write_foreign_pool(tmp_path_factory.mktemp("mixed")))


def reversed_twin(folder):
    """`big` with its bytes' ids in reverse order."""
    big, order = tiny.model(), [0, 1, *reversed(range(2, tiny.VOCABULARY))]
    twin = copy.deepcopy(big)
    with torch.no_grad():
        for table in (twin.get_input_embeddings(), twin.get_output_embeddings()):
            table.weight.copy_(table.weight[order])
    tiny.save(big, folder / "big")
    tiny.save(twin, folder / "twin", tiny.tokenizer(reverse=True))
    pool = '[target]\nmodel = "big"\n[[drafters]]\nmodel = "twin"\n'
    (folder / "pool.toml").write_text(pool)
    return read_pool(folder / "pool.toml")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_target_under_other_ids_is_always_accepted_even_when_sampling(tmp_path, backend):
    pool = open_pool(reversed_twin(tmp_path), backend=backend)
    assert list(pool.bridges) == ["twin"]
    chat, chain = [{"role": "user", "content": "Hi"}], {"chain": ["twin", "big"], "lengths": [4]}
    for temperature in (0, 1.5):
        request = build_request(
            pool,
            chat,
            max_tokens=61,
            seed=1,
            temperature=temperature,
            speculation=chain,
            ignore_eos=True,
        )
        [output] = tiny.Bench(pool).run(request)
        assert output.metrics.report()["acceptance_histogram"] == [0, 0, 0, 0, 12]


@settings(max_examples=60)
@given(data=st.data(), pages=st.sampled_from([9, 100]))
def test_output_is_the_targets_and_no_drafter_fails(mixed, data, pages):
    def speculation():
        drafters = [name for name in list(mixed.models)[:-1] if data.draw(st.booleans())]
        chain = [*data.draw(st.sampled_from([[], ["ngram"]])), *drafters, "big"]
        lengths = [data.draw(st.integers(1, 6)) for _ in chain[1:]]
        return {"chain": chain, "lengths": data.draw(st.sampled_from([None, lengths]))}

    batch = data.draw(st.lists(st.tuples(prompts, samplings), min_size=1, max_size=3))
    bench, failures = tiny.Bench(mixed, pages), []
    recover = bench.scheduler.failures.recover
    bench.scheduler.failures.recover = lambda *each: (failures.append(each[2]), recover(*each))
    assert_identical(mixed, [(*each, speculation()) for each in batch], bench)
    assert failures == []


@pytest.mark.parametrize("name", ["plain", "windowed", "recurrent"])
def test_after_rollbacks_a_drafter_has_the_logits_of_its_own_text(mixed, name):
    words, bridge, bench = mixed.tokenizer, mixed.bridges[name], tiny.Bench(mixed)
    prompt = words.encode_chat([{"role": "user", "content": "abcd bb xy " * 4}])
    transcript = Transcript(bench.cache, prompt)
    for text in ("abcd!", "ef", "ghabcdij", "k"):
        transcript.reserve([name, "big"], len(transcript.tokens) + 20)
        for tokens in (words.encode("zzabcd"), words.encode(text)):
            transcript.rollback(transcript.committed)
            transcript.extend(tokens)
            end, count = len(transcript.tokens), len(tokens)
            rows = mixed.models[name].forward(transcript.state(name).spans(end, count))
            transcript.advance(name, end)
        transcript.extend([5])
        transcript.commit()
    for row, length in zip(rows, range(end - count + 1, end + 1), strict=True):
        answer = transcript.tokens[len(prompt) : length]
        retold = bridge.prompt(tuple(prompt)) + [
            p for token in answer for p in bridge.pieces(token)
        ]
        [alone] = mixed.models[name].forward(
            [tiny.span(retold, 0, len(retold), list(range(20, 30)), 1)]
        )
        assert row.tolist() == alone.tolist()


def test_a_drafter_short_of_pages_reads_the_ends_of_tokens_and_does_not_fail(mixed):
    words, cache = mixed.tokenizer, tiny.Bench(mixed, pages=1).cache
    transcript = Transcript(cache, words.encode("0123456789"))
    assert transcript.reserve(["plain"], 13)
    transcript.extend(words.encode("abcd" * 3))
    [span] = transcript.state("plain").spans(13, 3)
    a, b, c, d = mixed.bridges["plain"].pieces(transcript.tokens[-1])
    assert (span.tokens[10:], span.picked) == ([a, b, c, d, d, d], [0, 1, 2])


@pytest.mark.parametrize("speculation", ["off", {"chain": ["ngram", "big"]}])
def test_a_prompt_is_not_retold_for_a_drafter_that_is_not_used(mixed, monkeypatch, speculation):
    retold = []
    for bridge in mixed.bridges.values():
        monkeypatch.setattr(bridge, "prompt", retold.append)
    request = build_request(mixed, "abab", max_tokens=8, ignore_eos=True, speculation=speculation)
    assert len(tiny.Bench(mixed).run(request)[0].token_ids) == 8
    assert retold == []


def test_pieces_are_joined_into_the_targets_tokens(mixed):
    bench, words = tiny.Bench(mixed), mixed.tokenizer
    bench.add(build_request(mixed, "a prompt"))
    [generation] = bench.scheduler.queue
    tokens, letters = generation.transcript.tokens, iter("abcd!ef?.")

    def verify(_):
        yield from ()
        tokens.extend(words.encode(next(letters)))
        return [Proposal(tokens[-1], 0.5)]

    with pytest.raises(StopIteration) as stop:
        next(generation.drafters["plain"].propose(4, verify, None))
    draft = [(words.decode([p.token]), p.confidence) for p in stop.value.value]
    assert draft == [("abcd", 0.5**4), ("!", 0.5), ("ef", 0.25), ("?", 0.5)]
    assert words.decode(tokens) == "a promptabcd!ef?"


def test_a_probe_measures_every_pair(mixed):
    bench = tiny.Bench(mixed)
    bench.add(
        build_request(mixed, "abc", max_tokens=40, seed=1, ignore_eos=True, speculation="off")
    )
    [generation] = bench.scheduler.queue
    bench.finish()
    specimen = generation.specimen()
    transcript = specimen.transcript(bench.cache, specimen.prompt_length)
    job = driver.Job(compare(mixed, bench.profile, transcript, specimen, 1))
    driver.run([job], mixed.models, lambda *_: None)
    assert job.error is None
    for name in mixed.bridges:
        assert bench.profile.agreement(name, "big", generation.band).acceptance.weight >= 20


def test_a_tokenizer_that_cannot_be_matched_is_refused_in_a_line(folder, tmp_path):
    inner = Tokenizer(models.WordPiece({"</s>": 0, "a": 1, "##b": 2}, unk_token="</s>"))
    inner.decoder = decoders.WordPiece()
    words = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    with pytest.raises(SetupError, match=r"^the tokens of .* cannot be matched [^\n]*$"):
        tiny.pool_of(folder / "big", tiny.save(tiny.model(), tmp_path, words))


REAL = [
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-4.0-350m",
]


@pytest.fixture(scope="module")
def real_words():
    return [ours.Tokenizer(AutoTokenizer.from_pretrained(name), 0, frozenset()) for name in REAL]


@pytest.mark.parametrize("system", [[], ["Be brief."]])
def test_a_conversation_is_retold_as_the_drafters_template_would_have_it(real_words, system):
    turns = [("system", s) for s in system] + [
        ("user", "One\n\ntwo"),
        ("assistant", "3"),
        ("user", "4"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    for target in real_words:
        for drafter in real_words[1:]:
            retold = Turns.of(target).retell(target.render_chat(messages), Turns.of(drafter))
            assert retold == drafter.render_chat(messages)

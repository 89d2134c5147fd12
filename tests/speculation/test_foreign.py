"""Drafters with another tokenizer."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specrouter.backends.opening import open_pool
from specrouter.errors import SetupError
from specrouter.intake.checks import build_request
from specrouter.kv.bridged import open_transcript
from specrouter.models import tokenizer as ours
from specrouter.models.pool_file import read_pool
from specrouter.models.turns import Turns
from specrouter.profiling.probe import compare
from specrouter.sampling.proposal import Proposal
from specrouter.speculation import driver
from tests import tiny
from tests.speculation.test_exactness import assert_identical, prompts, samplings

OTHER_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{{ '' }}{% endif %}"
)
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def merging(merges, template=tiny.TEMPLATE, markers=("</s>", "<s>")):
    """Every byte, and these longer tokens."""
    names = [*markers, *ALPHABET, *map("".join, merges)]
    inner = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=markers[0], bos_token=markers[1], chat_template=template
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Half of the target's tokens take the drafters two to four of theirs."""
    folder = tmp_path_factory.mktemp("mixed")
    merges = [(a, b) for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"]
    merges = [("a", "b"), ("c", "d"), ("ab", "cd"), *(m for m in merges if m[0] not in "ac")]
    size = tiny.VOCABULARY + len(merges)
    tiny.save(tiny.model(vocab_size=size), folder / "big", merging(merges))
    other = merging([("x", "y"), ("b", "b")], OTHER_TEMPLATE, ("<end>", "<start>"))
    tiny.save(tiny.model(seed=1, vocab_size=264), folder / "plain", other)
    tiny.save(tiny.family("mistral", vocab_size=264), folder / "windowed", other)
    tiny.save(tiny.family("qwen3_5"), folder / "recurrent", tiny.tokenizer(reverse=True))
    drafts = [folder / name for name in ("plain", "windowed", "recurrent")]
    return tiny.pool_of(folder / "big", *drafts)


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
    assert [error for error in failures if not (pages < 100 and type(error) is MemoryError)] == []


@pytest.mark.parametrize("name", ["plain", "windowed", "recurrent"])
def test_after_rollbacks_a_drafter_has_the_logits_of_its_own_text(mixed, name):
    words, bridge, bench = mixed.tokenizer, mixed.bridges[name], tiny.Bench(mixed)
    prompt = words.encode_chat([{"role": "user", "content": "abcd bb xy " * 4}])
    transcript = open_transcript(bench.cache, prompt, "", mixed.bridges, len(prompt))
    for text in ("abcd!", "ef", "ghabcdij", "k"):
        transcript.reserve([name, "big"], len(transcript.tokens) + 20)
        for tokens in (words.encode("zzabcd"), words.encode(text)):
            transcript.rollback(transcript.committed)
            transcript.tokens += tokens
            end, count = len(transcript.tokens), len(tokens)
            rows = mixed.models[name].forward([transcript.span(name, end, count)])
            rows = rows[transcript.token_ends(name, end, count)]
            transcript.advance(name, end)
        transcript.tokens.append(5)
        transcript.commit()
    for row, length in zip(rows, range(end - count + 1, end + 1), strict=True):
        answer = transcript.tokens[len(prompt) : length]
        own = bridge.prompt(tuple(prompt)) + [p for token in answer for p in bridge.pieces(token)]
        [alone] = mixed.models[name].forward([tiny.span(own, 0, len(own), list(range(20, 30)), 1)])
        assert row.tolist() == alone.tolist()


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
    transcript = specimen.transcript(mixed, bench.cache, specimen.prompt_length)
    transcript.reserve(mixed.models, len(specimen.tokens))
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

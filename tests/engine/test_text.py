import pytest
from hypothesis import given
from hypothesis import strategies as st

from specrouter.engine.request import Request
from specrouter.engine.text import TextStream
from specrouter.intake.checks import build_request
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.settings import Sampling
from tests import tiny

texts = st.text("ab €😀", max_size=20)


def pieces(pool, text, **settings):
    stream, sent = TextStream(pool.tokenizer, build_request(pool, "é", **settings)), []
    for token in pool.tokenizer.encode(text):
        sent.append(stream.push(token))
        if stream.stopped:
            break
    return [*sent, stream.flush()]


@given(texts, st.lists(st.text("ab €😀", min_size=1, max_size=3), max_size=3), st.booleans())
def test_the_stream_is_the_text_up_to_the_stop_that_ends_first(pool, text, stops, include):
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(found)[0 if include else 1]] if found else text
    assert "".join(pieces(pool, text, stop=stops, include_stop_str_in_output=include)) == expected


def test_only_half_a_character_and_the_start_of_a_stop_wait(pool):
    assert pieces(pool, "a€xyx", stop="xz") == ["a", "", "", "€", "", "xy", "", "x"]


def test_special_tokens_are_shown_only_when_asked_for(pool):
    assert "".join(pieces(pool, "a<s>b")) == "ab"
    assert "".join(pieces(pool, "a<s>b", skip_special_tokens=False)) == "a<s>b"


@given(st.lists(st.sampled_from([1, 2, 3, 4, 5, 5, 5, 6]), max_size=60))
def test_whole_characters_never_wait_behind_broken_ones(tokens):
    e2, x82, xac, xff = "âĤ¬ÿ"  # As byte-level vocabularies spell these bytes.
    vocabulary = ["</s>", "<s>", "a", e2, e2 + x82, xac + e2 + x82, xff]
    inner = tiny.Tokenizer(tiny.models.BPE({text: i for i, text in enumerate(vocabulary)}, []))
    inner.decoder = tiny.decoders.ByteLevel()
    words = Tokenizer(
        tiny.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>"), 7, frozenset()
    )
    stream, sent = TextStream(words, Request([2], 99, Sampling())), ""
    for count, token in enumerate(tokens, 1):
        sent += stream.push(token)
        assert sent.startswith(words.decode(tokens[:count]).rstrip("\ufffd"))
        assert len(stream._pending) < 8
    assert sent + stream.flush() == words.decode(tokens)


def test_a_stop_string_may_hold_a_special_token_that_the_text_leaves_out(pool):
    assert "".join(pieces(pool, "a<s>b<s>user", stop="<s>user")) == "ab"
    assert "".join(pieces(pool, "a<s>b", stop="<s>", include_stop_str_in_output=True)) == "a<s>"
    assert "".join(pieces(pool, "a<s>", stop="<s>user")) == "a"


@pytest.mark.parametrize("prompt", ["猫猫", "a猫", "😀😀", "a"])
def test_a_space_after_a_prompt_of_byte_tokens_is_kept(prompt):
    vocabulary = ["</s>", "▁a", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {text: i for i, text in enumerate(vocabulary)}
    inner, steps = tiny.Tokenizer(tiny.models.BPE(ids, [], byte_fallback=True)), tiny.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    words = Tokenizer(tiny.PreTrainedTokenizerFast(tokenizer_object=inner), len(ids), frozenset())
    stream = TextStream(words, Request(words.encode(prompt), 9, Sampling()))
    assert stream.push(1) + stream.push(1) == " a a"

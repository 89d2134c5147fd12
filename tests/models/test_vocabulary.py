"""The tokenizers of GGUF files, held to llama.cpp's vectors and to what it mends at load."""

import pytest
from tokenizers import Tokenizer

from specrouter.models.sources.gguf.header import read_header
from specrouter.models.sources.gguf.mends import mended
from specrouter.models.sources.gguf.vocabulary import describe_tokenizer
from tests import llama_cpp

# The number of vectors for each vocabulary whose pre-tokenizer is supported.
VECTORS = {
    **dict.fromkeys(("command-r", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3"), 46),
    **{"deepseek-coder": 46, "qwen2": 46, "qwen35": 50, "refact": 46, "starcoder": 46},
}


def published(name, **changes):
    """A vocabulary's metadata. A change to None leaves out that key of the tokenizer's."""
    metadata = read_header([llama_cpp.folder() / "models" / f"ggml-vocab-{name}.gguf"])[0]
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def built(metadata):
    described = describe_tokenizer(mended(metadata, {})[0])
    tokenizer = Tokenizer.from_str(described["json"])
    return tokenizer, {tokenizer.id_to_token(token) for token in described["ends"]}


def words_of(tokenizer, text):
    return [tokenizer.id_to_token(token) for token in tokenizer.encode(text).ids]


def assert_vectors_pass(name, tokenizer):
    stem = llama_cpp.folder() / "models" / f"ggml-vocab-{name}.gguf"
    written, gap = stem.with_suffix(".gguf.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    texts = written.removesuffix(gap).split(gap)
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) == VECTORS[name]
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == [*map(int, line.split())]


@pytest.mark.parametrize("name", VECTORS)
def test_llama_cpps_vectors_pass(name):
    assert_vectors_pass(name, built(published(name))[0])


def test_granite_docling_splits_as_gpt_2_does():
    assert_vectors_pass("gpt-2", built(published("gpt-2", pre="granite-docling"))[0])


def test_minicpm_5_takes_out_numbers_first_and_adds_no_token():
    tokenizer = built(published("llama-bpe", pre="minicpm5", add_bos_token=None))[0]
    assert words_of(tokenizer, "a  1234") == ["a", "ĠĠ", "123", "4"]


def test_llama_3_is_known_by_its_vocabulary_when_no_pre_tokenizer_is_named():
    tokenizer, ends = built(published("llama-bpe", pre=None))
    assert_vectors_pass("llama-bpe", tokenizer)
    assert words_of(tokenizer, "Hi") == ["<|begin_of_text|>", "Hi"]
    assert ends == {"<|end_of_text|>", "<|eot_id|>"}


def test_gemma_4_as_ollama_writes_it_with_its_markers_typed_as_words():
    kinds = [6 if kind == 6 else 1 for kind in published("gemma-4")["tokenizer.ggml.token_type"]]
    changes = {"model": "llama", "add_space_prefix": None, "add_bos_token": False}
    tokenizer, ends = built(published("gemma-4", token_type=kinds, eos_token_id=106, **changes))
    assert_vectors_pass("gemma-4", tokenizer)
    assert words_of(tokenizer, "<|turn>user<turn|>") == ["<bos>", "<|turn>", "user", "<turn|>"]
    answer = tokenizer.encode("<|turn>user</s><eos>", add_special_tokens=False).ids
    assert tokenizer.decode(answer) == "user</s>"
    assert ends == {"<eos>", "<turn|>"}


def test_phi_3s_markers_swallow_the_white_space_after_them():
    tokenizer, _ = built(published("phi-3"))
    chat = words_of(tokenizer, "<|user|>\nHi<|end|>\n<|assistant|>\n")
    assert chat == ["<s>", "<|user|>", "▁Hi", "<|end|>", "<|assistant|>"]
    assert words_of(tokenizer, "<|endoftext|>\n")[1:] == ["<|endoftext|>", "▁", "<0x0A>"]


def small(words, template="", **fields):
    metadata = {"general.architecture": "granite", "tokenizer.chat_template": template}
    fields = {"tokens": words, "model": "gpt2", "pre": "gpt-2"} | fields
    return built(metadata | {f"tokenizer.ggml.{key}": value for key, value in fields.items()})


def test_markers_that_are_typed_as_words_are_single_tokens_and_tags_of_html_are_not():
    markers = ["<|start_of_role|>", "<｜User｜>", "<start_of_turn>", "[INST]", "<think>"]
    words = [*markers, "<b>", "<|>", "<not_written>", *"<>b|_enotwri"]
    tokenizer, _ = small(words, "<start_of_turn>[INST]<think><b>", token_type=[1] * len(words))
    encoded = tokenizer.encode("".join(words[:8]))
    assert encoded.tokens == [*markers, *"<b><|><not_written>"]
    assert tokenizer.decode(encoded.ids[:5]) == "<think>"


@pytest.mark.parametrize(
    ("words", "fields", "ends"),
    [
        (["a", "<|end|>", "</s>"], {"token_type": [1, 3, 3]}, {"<|end|>", "</s>"}),
        (["a", "<|fim_middle|>", "<|file_sep|>"], {}, {"<|file_sep|>"}),
        (["a", "<|end|>", "<|return|>"], {}, {"<|return|>"}),
        (["a", "b", "</s>"], {"eos_token_ids": [1], "token_type": [1, 3, 4]}, {"b"}),
    ],
)
def test_end_tokens_are_found_whether_or_not_they_are_named(words, fields, ends):
    assert small(words, **fields)[1] == ends


def test_text_is_composed_if_the_file_asks():
    words = ["e", "Ã", "©", "Ì", "ģ"]  # The bytes of é, and of its accent.
    assert small(words)[0].encode("e\u0301").tokens == ["e", "Ì", "ģ"]
    assert small(words, **{"normalizer.nfc": True})[0].encode("e\u0301").tokens == ["Ã", "©"]

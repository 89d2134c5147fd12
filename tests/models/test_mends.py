"""What Ollama's files of full-sized models leave out, or get wrong."""

import pytest

from specrouter.models.sources.gguf.header import Entry
from specrouter.models.sources.gguf.mends import mended
from tests import llama_cpp, tiny

VISION = {"v.blk.0.attn_q.weight": Entry(0, 0, "F32", [1, 1])}
GEMMA4 = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": ["a b"]}
TURNS = zip(("system", "user", "assistant", "user"), ("S", "A\n", "B", "C"), strict=True)
CHAT = [{"role": role, "content": text} for role, text in TURNS]


def fields_of(family, fields, entries=VISION):
    return mended({"general.architecture": family, **fields}, entries)[0]


def rendered(template):
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    return tiny.tokenizer().apply_chat_template(CHAT, chat_template=template, **options)


@pytest.mark.parametrize(
    ("layers", "factor", "cap"), [(26, None, None), (34, 8, 30), (62, 8, 30), (18, None, 30)]
)
def test_gemma_3_is_corrected_by_its_size(layers, factor, cap):
    written = {"block_count": layers, "context_length": 8192, "attention.sliding_window": 512}
    fields = fields_of("gemma3", written | {"final_logit_softcapping": 30})
    assert fields.get("rope.scaling.factor") == factor
    assert fields.get("final_logit_softcapping") == cap


@pytest.mark.parametrize(
    ("family", "fields", "published"),
    [
        ("gemma4", GEMMA4, "google-gemma-4-31B-it"),
        ("mistral3", {}, "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_a_file_with_no_template_chats_as_the_published_one_does(family, fields, published):
    path = llama_cpp.folder() / "models" / "templates" / f"{published}.jinja"
    template = fields_of(family, fields)["tokenizer.chat_template"]
    assert rendered(template) == rendered(path.read_text(encoding="utf-8"))


def test_a_small_gemma_4_begins_its_answer_with_no_empty_thought():
    fields = fields_of("gemma4", GEMMA4 | {"embedding_length_per_layer_input": 256})
    assert rendered(fields["tokenizer.chat_template"]).endswith("C<turn|>\n<|turn>model\n")


@pytest.mark.parametrize("family", ["gemma4", "mistral3"])
def test_a_files_template_stays_and_a_base_model_from_llama_cpp_gets_none(family):
    written = GEMMA4 | {"tokenizer.chat_template": "mine"}
    assert fields_of(family, written)["tokenizer.chat_template"] == "mine"
    assert "tokenizer.chat_template" not in fields_of(family, {}, {})

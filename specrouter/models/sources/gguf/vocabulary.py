"""Builds the tokenizer that a GGUF file describes, to cut text as llama.cpp does.

transformers' own builder drops control tokens that are not ASCII, and splits digits and leading
spaces otherwise, so only its table of patterns and its search for merges are used.
"""

import re
from itertools import chain, repeat
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from specrouter.models.sources.end_tokens import usual_ends

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Converters may type a marker as an ordinary token. No ordinary one is written like these,
_MARKER = re.compile(r"<[|｜].+[|｜]>|<\|\w+>|<\w+\|>|<fim[-_]\w+>")
# nor like these, if the template writes it. Gemma has HTML's tags as words, so most do not count.
_TEMPLATE_MARKER = re.compile(r"</?(?:think|[a-z]+_[a-z_]+)>|\[/?[A-Z_]{3,}\]")
_SPOKEN = re.compile(r"</?(?:think|tool_\w+)>")  # They are part of an answer's text.
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # Where other markers strip what follows them.
_DIGITS_APART = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_AS_GPT_2 = ("gpt-2", "phi-2", "olmo", "granite-docling", "mellum", "trillion", "a.x-4.0")
# Each pattern cuts the pieces that the one before it left. Any from transformers' table is last.
_FIRST_SPLITS = {
    "deepseek-coder": (
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}",
    ),
    "minicpm5": (r"\p{N}{1,3}",),
}
_SPLIT_AS = {"pixtral": "tekken", "minicpm5": "llama3"}
# These take a word that is in the vocabulary whole, and begin each text with a token.
_WHOLE_WORDS = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "pixtral",
    "tekken",
    "midm-2.0",
    "lfm2",
)


def describe_tokenizer(metadata: dict[str, Any]) -> dict[str, Any]:
    """The Rust tokenizer as JSON, transformers' arguments beside it, and the end tokens."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    words = fields["tokens"]
    ids = {word: token for token, word in enumerate(words)}
    if fields["model"] not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer is of the unknown kind {fields['model']!r:.20}")
    tokenizer = (_of_bytes if fields["model"] == "gpt2" else _of_pieces)(fields, ids)

    prefix = "tokenizer.chat_template"
    templates = {
        key.removeprefix(prefix).lstrip(".") or "default": str(value)
        for key, value in metadata.items()
        if key == prefix or key.startswith(f"{prefix}.")
    }
    added = _added_tokens(words, fields.get("token_type") or [], "".join(templates.values()))
    end_words = usual_ends(ids, [word for word, special in added.items() if special])
    added |= dict.fromkeys(sorted(end_words), True)
    strips = fields.get("strip_after_markers", False)
    tokenizer.add_tokens(
        [
            AddedToken(w, normalized=False, special=special, rstrip=strips and w not in _KEEP_SPACE)
            for w, special in added.items()
        ]
    )

    named = {key: fields.get(f"{key}_token_id", -1) for key in (*_ROLES.values(), "eot", "eom")}
    named = {key: token for key, token in named.items() if 0 <= token < len(words)}
    if fields["model"] == "llama" and words[1:3] == ["<s>", "</s>"]:
        named = {"bos": 1, "eos": 2} | named
    usually = fields["model"] != "gpt2" or fields.get("pre") in _WHOLE_WORDS
    before = ["bos"] if "bos" in named and fields.get("add_bos_token", usually) else []
    after = ["eos"] if "eos" in named and fields.get("add_eos_token") else []
    tokenizer.post_processor = TemplateProcessing(
        [*before, "$A", *after], special_tokens=[(key, named[key]) for key in before + after]
    )

    # Naming a word would make it special, and some files pad with an ordinary one.
    arguments: dict[str, Any] = {
        role: words[named[key]]
        for role, key in _ROLES.items()
        if key in named and (key in ("bos", "eos") or added.get(words[named[key]]))
    }
    for name, template in templates.items():  # llama.cpp begins a chat with it too.
        if before and "bos_token" not in template and words[named["bos"]] not in template:
            templates[name] = "{{ bos_token }}" + template
    arguments["chat_template"] = templates if len(templates) > 1 else templates.get("default")
    ends = {named[key] for key in ("eos", "eot", "eom") if key in named}
    ends |= {*fields.get("eos_token_ids", ()), *(ids[word] for word in end_words)}
    return {"json": tokenizer.to_str(), "arguments": arguments, "ends": sorted(ends)}


def _added_tokens(words: list[str], kinds: list[int], template: str) -> dict[str, bool]:
    """The words that are always one token, and whether each is special: left out of answers."""
    added, written = {}, set(_TEMPLATE_MARKER.findall(template))
    for word, kind in zip(words, chain(kinds, repeat(TokenType.NORMAL)), strict=False):
        if kind in _SPECIAL or kind == TokenType.USER_DEFINED:
            added[word] = kind in _SPECIAL
        elif kind == TokenType.NORMAL and (word in written or _MARKER.fullmatch(word)):
            added[word] = not _SPOKEN.fullmatch(word)
    return added


def _of_bytes(fields: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    kind = fields.get("pre", "")
    usual = GGUF_PRE_TOKENIZER_SPLITS.get(_SPLIT_AS.get(kind, kind))
    patterns = [*_FIRST_SPLITS.get(kind, ()), *filter(None, [usual])]
    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    if kind in _DIGITS_APART:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif not kind:
        raise ValueError("it does not name its pre-tokenizer; use a newer file, or its safetensors")
    elif not patterns and kind not in _AS_GPT_2:
        raise ValueError(f"its pre-tokenizer {kind!r:.20} is unknown; give its safetensors")
    merges: Any = [tuple(merge.split(" ", 1)) for merge in fields.get("merges", ())]
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=kind in (*_WHOLE_WORDS, "minicpm5")))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if fields.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _of_pieces(fields: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    """SentencePiece. Unless the file has its merges, they follow from its pieces' scores."""
    from transformers.tokenization_utils_base import generate_merges

    if fields["model"] == "gemma4":
        merges: Any = [tuple(merge.split(" ", 1)) for merge in fields["merges"]]
    else:
        scores = fields["scores"]
        if len(set(scores)) == 1:  # The converter had none. Pieces are in the order of merging.
            scores = range(0, -len(scores), -1)
        merges = generate_merges(
            ids, dict(zip(fields["tokens"], chain(scores, repeat(0)), strict=False))
        )
    tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
    spaced = bool(fields.get("add_space_prefix", True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * spaced])
    return tokenizer

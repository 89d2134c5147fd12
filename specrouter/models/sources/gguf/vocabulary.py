"""Builds the tokenizer that a GGUF file describes, to cut text as llama.cpp does.

transformers' own builder drops control tokens that are not ASCII, and splits digits and leading
spaces otherwise, so only its table of patterns and its search for merges are used.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token. Models end their turns with these too.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<turn|>"),
)
_DIGITS_APART = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
# These take a word that is in the vocabulary whole, and begin each text with a token.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken", "midm-2.0")


def describe_tokenizer(metadata: dict[str, Any]) -> dict[str, Any]:
    """The Rust tokenizer as JSON, transformers' arguments beside it, and the end tokens."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    words, kinds = own["tokens"], own.get("token_type") or []
    ids = {word: token for token, word in enumerate(words)}
    if own["model"] not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer is of the unknown kind {own['model']!r:.20}")
    tokenizer = (_of_bytes if own["model"] == "gpt2" else _of_pieces)(own, ids)

    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_tokens(
        [
            AddedToken(word, normalized=False, special=kind in special)
            for word, kind in zip(words, kinds, strict=False)
            if kind in (*special, TokenType.USER_DEFINED)
        ]
    )
    named = {key: own.get(f"{key}_token_id", -1) for key in (*_ROLES.values(), "eot", "eom")}
    named = {key: token for key, token in named.items() if 0 <= token < len(words)}
    usually = own["model"] != "gpt2" or own.get("pre") in _WHOLE_WORDS
    before = ["bos"] if "bos" in named and own.get("add_bos_token", usually) else []
    after = ["eos"] if "eos" in named and own.get("add_eos_token") else []
    tokenizer.post_processor = TemplateProcessing(
        [*before, "$A", *after], special_tokens=[(key, named[key]) for key in before + after]
    )

    # Naming a word would make it special, and some files pad with an ordinary one.
    marks = {token for token, kind in enumerate(kinds) if kind in special}
    arguments: dict[str, Any] = {
        role: words[named[key]]
        for role, key in _ROLES.items()
        if key in named and (key in ("bos", "eos") or named[key] in marks)
    }
    prefix = "tokenizer.chat_template"
    templates = {
        key.removeprefix(prefix).lstrip(".") or "default": str(value)
        for key, value in metadata.items()
        if key == prefix or key.startswith(f"{prefix}.")
    }
    for name, template in templates.items():  # llama.cpp begins a chat with it too.
        if before and "bos_token" not in template and words[named["bos"]] not in template:
            templates[name] = "{{ bos_token }}" + template
    arguments["chat_template"] = templates if len(templates) > 1 else templates.get("default")
    ends = {named[key] for key in ("eos", "eot", "eom") if key in named}
    ends |= {ids[word] for word in _ENDS if word in ids}
    return {"json": tokenizer.to_str(), "arguments": arguments, "ends": sorted(ends)}


def _of_bytes(own: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    kind, steps = own.get("pre"), list[Any]()
    if pattern := GGUF_PRE_TOKENIZER_SPLITS.get("tekken" if kind == "pixtral" else kind or ""):
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    elif kind in _DIGITS_APART:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif kind not in ("gpt-2", "phi-2", "olmo"):
        raise ValueError(f"its pre-tokenizer {kind!r:.20} is unknown; give its safetensors")
    merges: Any = [tuple(merge.split(" ", 1)) for merge in own.get("merges", ())]
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=kind in _WHOLE_WORDS))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _of_pieces(own: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    """SentencePiece. Unless the file has its merges, they follow from its pieces' scores."""
    from transformers.tokenization_utils_base import generate_merges

    if own["model"] == "gemma4":
        merges: Any = [tuple(merge.split(" ", 1)) for merge in own["merges"]]
    else:
        scores = own["scores"]
        if len(set(scores)) == 1:  # The converter had none. Pieces are in the order of merging.
            scores = range(0, -len(scores), -1)
        merges = generate_merges(ids, dict(zip(own["tokens"], scores, strict=True)))
    tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
    spaced = bool(own.get("add_space_prefix", True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * spaced])
    return tokenizer

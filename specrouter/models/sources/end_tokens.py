"""The tokens that end an answer, though a model's files may not list them."""

from collections.abc import Collection

_ENDS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>"),  # Llama, Granite
        *("<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>"),  # Qwen, Phi, gpt-oss
        *("<eos>", "<end_of_turn>", "<turn|>"),  # Gemma
        *("<｜end▁of▁sentence｜>", "<EOT>", "▁<EOT>"),  # DeepSeek, Code Llama
        *("<end_of_utterance>", "[EOS]", "[EOT]", "[e~["),  # SmolVLM, Kimi, MiniMax
        *("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),  # These follow code that is filled in.
    )
)


def usual_ends(words: Collection[str], special: Collection[str]) -> frozenset[str]:
    """Among a vocabulary's words, of which some are special."""
    ends = _ENDS.intersection(words)
    if "<|return|>" in ends or "<|flush|>" in words:  # Their turns go on after a message's end.
        ends -= {"<|end|>"}
    # In Gemma's and Qwen's vocabularies, </s> is a tag of HTML.
    return ends | ({"</s>"} if "</s>" in special else set())

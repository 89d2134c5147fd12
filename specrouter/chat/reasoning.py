"""The block in which a model thinks before it answers."""

from specrouter.models.tokenizer import Tokenizer

OPENER, CLOSER = "<think>", "</think>"
_TAIL = 12  # Tokens that hold the opener even byte by byte, and some line breaks after it.


def is_open(tokenizer: Tokenizer, prompt: list[int]) -> bool:
    """Whether the prompt itself opens the block, as some chat templates do."""
    return tokenizer.decode(prompt[-_TAIL:], False).rstrip().endswith(OPENER)


def then_answer(tokenizer: Tokenizer) -> str:
    """Lark's `start`, for a model that may finish thinking before the rule `answer`."""
    end = tokenizer.in_lark(CLOSER)
    rule = "thought" if end.startswith("<") else "thought[lazy]"  # Text can match too much.
    return f"start: thought /\\n{{0,2}}/ answer\n{rule}: /(?s:.*)/ {end}"

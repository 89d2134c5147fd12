"""Turns the token ids that a client sends to be embedded back into text.

They may be the model's own. But LangChain sends OpenAI's, those of cl100k_base, whatever model it
names, and to any other model those would mean nonsense.
"""

import logging
from collections.abc import Sequence
from typing import Any

from specrouter.errors import RequestError, first_line

log = logging.getLogger(__name__)

# IBM's tokenizer, under the Apache licence, has the ordinary tokens of cl100k_base with their ids.
OPENAI_VOCABULARY = "ibm-granite/granite-4.0-350m", "tokenizer.json"
_OPENAI_TOKENS = 100_256
_SEND_TEXT = "send text instead (in LangChain, set check_embedding_ctx_length=False)"


def fetch_openai_vocabulary() -> None:
    from huggingface_hub import hf_hub_download

    try:
        _ = _fetched() or hf_hub_download(*OPENAI_VOCABULARY)
    except Exception as error:
        log.info("Embeddings will not take OpenAI's token ids: %s", first_line(error))


def texts_of(inputs: Sequence[list[int]], tokenizer: Any) -> tuple[list[str], list[str]]:
    """With any warnings. `tokenizer` is the model's."""

    def own_texts() -> list[str]:
        return list(tokenizer.batch_decode(inputs, skip_special_tokens=True))

    if not all(inputs) or min(map(min, inputs)) < 0:
        raise RequestError("input must hold lists of token ids, none of them empty", "input")
    largest, markers = max(map(max, inputs)), set(tokenizer("")["input_ids"])
    may_be_own = largest < len(tokenizer)
    if may_be_own and markers and all(markers <= {ids[0], ids[-1]} for ids in inputs):
        return own_texts(), []
    if may_be_own and not markers and tokenizer(own_texts())["input_ids"] == list(inputs):
        return own_texts(), []
    if largest < _OPENAI_TOKENS and (path := _fetched()):
        from tokenizers import Tokenizer

        theirs = Tokenizer.from_file(path)
        texts = theirs.decode_batch(inputs)
        again = [each.ids for each in theirs.encode_batch_fast(texts, add_special_tokens=False)]
        if not may_be_own or again == list(inputs):
            return texts, ["input: the token ids were read as OpenAI's, those of cl100k_base"]
        return own_texts(), []
    message = (
        f"input has token ids that are not this model's, with its special tokens; {_SEND_TEXT}"
    )
    raise RequestError(message, "input")


def _fetched() -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(*OPENAI_VOCABULARY)
    return path if isinstance(path, str) else None

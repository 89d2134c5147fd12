"""The bodies of `/completion` and `/infill`, and what the OpenAPI page says of their reply."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictInt

from specrouter.server.apis.bodies import Body, GenerationBody, List
from specrouter.server.apis.conversations import MAX_MESSAGES
from specrouter.server.openapi import Reported


class LlamaCppBody(GenerationBody):
    limit_is_ceiling = True

    # Clients send these with every request, so they are named in `warnings` and not refused.
    samplers: List[str] | str = []
    n_indent: int = 0
    t_max_predict_ms: int = 0


class ContinuationBody(LlamaCppBody):
    """One prompt: a text, or token ids. For several, use `/v1/completions`."""

    prompt: str | List[StrictInt]


class ExtraFile(Body):
    filename: str = ""
    text: str


class InfillBody(LlamaCppBody):
    """The answer goes between the prefix and the suffix, and continues any `prompt`."""

    own_names: ClassVar = {"prompt": "input_prefix"}

    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""
    input_extra: Annotated[List[ExtraFile], Field(max_length=MAX_MESSAGES)] = []


class Continuation(Reported):
    content: str
    tokens: list[int]
    stop: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool

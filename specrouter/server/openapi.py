"""What the OpenAPI page says of responses. Tests hold real responses to it."""

from typing import Any, Literal

from pydantic import BaseModel

_ERRORS = {
    400: "Bad input.",
    401: "A key is missing or wrong.",
    403: "The Host is not allowed, or /admin is closed.",
    404: "An unknown model.",
    408: "The body took too long to arrive.",
    409: "The model is not loaded, and this route does not load it.",
    413: "The body is too large.",
    415: "The body is compressed.",
    429: "The queue is full.",
    500: "The request failed.",
    504: "The request passed its time limit.",
}
_CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
# Left to itself, the page fills in every field, with values that are refused.
_EXAMPLES = {
    "/v1/completions": {"prompt": "The capital of France is", "max_tokens": 16},
    "/v1/chat/completions": _CHAT | {"max_tokens": 32},
    "/v1/messages": _CHAT | {"max_tokens": 32},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/responses": {"input": "What is the capital of France?", "max_output_tokens": 32},
    "/v1/responses/input_tokens": {"input": "What is the capital of France?"},
    "/completion": {"prompt": "The capital of France is", "n_predict": 16},
    "/infill": {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 16},
    "/v1/embeddings": {"input": ["The capital of France is Paris."]},
    "/v1/rerank": {"query": "Where is Paris?", "documents": ["In France.", "It is noon."]},
    "/api/chat": _CHAT | {"stream": False, "options": {"num_predict": 32}},
    "/api/generate": {"prompt": "Why is the sky blue?", "options": {"num_predict": 32}},
    "/api/embed": {"input": ["The capital of France is Paris."]},
    "/api/embeddings": {"prompt": "The capital of France is Paris."},
    "/api/show": {},
    "/tokenize": {"prompt": "The capital of France is"},
    "/detokenize": {"tokens": [100, 101]},
    "/admin/chain": {"speculation": "auto"},
    "/admin/rollout": {"share": 1},
    "/admin/slo": {"drift": 0.15},
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


class OllamaError(BaseModel):
    error: str


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int] | None = None


class ChainSteps(BaseModel):
    chain: list[str]
    steps: int


class SpeculativeDecoding(BaseModel):
    num_spec_steps: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    draft_acceptance_rate: float
    mean_acceptance_length: float
    acceptance_histogram: list[int]
    chains: list[ChainSteps]


class AnswerMetrics(BaseModel):
    speculative_decoding: SpeculativeDecoding


class Reported(BaseModel):
    model: str
    metrics: AnswerMetrics
    warnings: list[str] | None = None


class _Answer(Reported):
    id: str
    created: int
    usage: Usage


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | None = None
    proposers: list[dict[str, str]] | None = None


class Completion(_Answer):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class MadeCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AnswerMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: CalledFunction | None = None
    tool_calls: list[MadeCall] | None = None


class ChatChoice(BaseModel):
    index: int
    message: AnswerMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]
    token_ids: list[int] | None = None
    proposers: list[dict[str, str]] | None = None


class ChatCompletion(_Answer):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class Piece(BaseModel):
    id: int
    piece: str | list[int]


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int] | list[Piece]


class Detokenized(BaseModel):
    prompt: str
    content: str


def streamable(
    model: type[BaseModel], events: str = "`data:` events that each hold a chunk, then `[DONE]`"
) -> dict[int | str, dict[str, Any]]:
    note = f"With `stream`: {events}."
    return {200: {"model": model, "description": note, "content": {"text/event-stream": {}}}}


def correct(document: dict[str, Any]) -> None:
    """FastAPI promises its own 422, and knows nothing of the guards in front of the routes."""
    for path, operations in document["paths"].items():
        form = "OllamaError" if path.startswith("/api/") else "Error"
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{form}"}}}
        for operation in operations.values():
            operation["responses"].pop("422", None)
            for status, meaning in _ERRORS.items():
                operation["responses"][str(status)] = {"description": meaning, "content": content}
            operates = path.startswith(("/admin", "/health", "/metrics"))
            operation["tags"] = ["Operators" if operates else "Clients"]
            if path in _EXAMPLES and (body := operation.get("requestBody")):
                body["content"]["application/json"]["example"] = _EXAMPLES[path]
            if path != "/health":
                operation["security"] = [{}, {"key": []}]
    document["tags"] = [{"name": "Clients"}, {"name": "Operators"}]
    error = Error.model_json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= {**error.pop("$defs"), "Error": error}
    document["components"]["schemas"]["OllamaError"] = OllamaError.model_json_schema()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for name in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(name, None)

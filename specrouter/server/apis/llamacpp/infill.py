"""`/infill`: its body, its reply and its route."""

from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from specrouter.engine.request import Output
from specrouter.engine.request import Request as EngineRequest
from specrouter.intake.infill import ENDS, File, Gap, encode_gap
from specrouter.server import openapi
from specrouter.server.apis.bodies import Body, GenerationBody, List
from specrouter.server.apis.conversations import MAX_MESSAGES
from specrouter.server.apis.reporting import report
from specrouter.server.apis.service import Order, Service
from specrouter.server.dialects import Json


class ExtraFile(Body):
    filename: str = ""
    text: str


class InfillBody(GenerationBody):
    """The answer goes between the prefix and the suffix, and continues any `prompt`."""

    own_names: ClassVar = {"prompt": "input_prefix"}
    limit_is_ceiling = True

    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""
    input_extra: Annotated[List[ExtraFile], Field(max_length=MAX_MESSAGES)] = []
    # Editors send these with every request, so they are named in `warnings` and not refused.
    samplers: List[str] | str = []
    n_indent: int = 0
    t_max_predict_ms: int = 0


class Infill(openapi.Reported):
    content: str
    tokens: list[int]
    stop: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool


class InfillReply:
    def __init__(self, body: InfillBody, model: str, request: EngineRequest) -> None:
        self._model = model
        self._request = request
        self._outputs: list[Output] = []
        asked = {"samplers": body.samplers, "n_indent": body.n_indent}
        asked |= {"t_max_predict_ms": body.t_max_predict_ms > 0}
        self._warnings = [f"{name} has no effect here" for name, value in asked.items() if value]

    @property
    def is_complete(self) -> bool:
        return bool(self._outputs and self._outputs[-1].finish_reason)

    def add(self, index: int, output: Output) -> None:
        self._outputs.append(output)

    def whole(self) -> Json:
        output = Output.join(self._outputs)
        assert output.metrics
        stopped = "word" if output.stop_string else "eos"
        return {
            **_piece(output),
            "model": self._model,
            "stop_type": "limit" if output.finish_reason == "length" else stopped,
            "stopping_word": output.stop_string or "",
            "tokens_predicted": len(output.token_ids),
            "tokens_evaluated": len(self._request.prompt),
            "tokens_cached": output.cached_tokens,
            "truncated": False,
            **report(output.metrics, [*self._request.warnings, *self._warnings]),
        }

    def chunks(self, index: int, output: Output) -> list[Json]:
        """As in llama.cpp, the last has no text of its own."""
        self.add(index, output)
        last = [self.whole() | {"content": "", "tokens": []}] if self.is_complete else []
        return [_piece(output) | {"stop": False}, *last]


def _piece(output: Output) -> Json:
    return {"content": output.text, "tokens": output.token_ids, "stop": True}


def _prepare(body: InfillBody, order: Order) -> tuple[list[EngineRequest], InfillReply]:
    others = [File(file.filename, file.text) for file in body.input_extra]
    gap, pool = Gap(body.input_prefix, body.input_suffix, body.prompt, others), order.pool
    prompt = encode_gap(pool.tokenizer, gap, pool.context, True, "input_suffix")
    request = order.request(prompt, ends=ENDS)
    return [request], InfillReply(body, order.model, request)


def infill_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.post("/infill", responses=openapi.streamable(Infill, "events until one has `stop`"))
    async def infill(body: InfillBody, request: Request) -> Response:
        return service.answer(body, request, _prepare)

    return routes

"""`/completion`, `/infill` and `/props`."""

from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from specrouter.catalogue.entry import Entry
from specrouter.engine.request import Request as EngineRequest
from specrouter.intake.infill import ENDS, File, Gap, encode_gap
from specrouter.server import openapi
from specrouter.server.apis.llamacpp.replies import LlamaCppReply
from specrouter.server.apis.llamacpp.schemas import Continuation, ContinuationBody, InfillBody
from specrouter.server.apis.models import Models
from specrouter.server.apis.service import Order, Service


def llamacpp_routes(models: Models) -> APIRouter:
    routes, replies = APIRouter(), openapi.streamable(Continuation, "events until one has `stop`")

    @routes.post("/completion", responses=replies)
    async def completion(body: ContinuationBody, request: Request) -> Response:
        return models.answer(body, request, _prepare_completion)

    @routes.post("/infill", responses=replies)
    async def infill(body: InfillBody, request: Request) -> Response:
        return models.answer(body, request, _prepare_infill)

    @routes.get("/props")
    async def props(model: str | None = None) -> dict[str, Any]:
        """What llama.cpp's clients read to set themselves up: the context and the template."""
        model = models.among_several(model)
        return await models.ask(model, partial(_props, models.find(model, "generate")))

    return routes


def _props(entry: Entry, service: Service) -> dict[str, Any]:
    tokenizer = service.pool.tokenizer.describe()
    template = tokenizer["chat_template"]
    defaults = {k.replace("repetition_", "repeat_"): v for k, v in service.defaults.items()}
    return {
        "default_generation_settings": {"n_ctx": service.pool.context, "params": defaults},
        "total_slots": service.max_running,
        "model_alias": entry.name,
        "model_path": entry.root,
        "modalities": {"vision": False, "audio": False},
        "chat_template": template.get("default", "")
        if isinstance(template, dict)
        else template or "",
        **{name: tokenizer[name] or "" for name in ("bos_token", "eos_token")},
        "build_info": f"specrouter {version('specrouter')}",
    }


def _prepare_completion(
    body: ContinuationBody, order: Order
) -> tuple[list[EngineRequest], LlamaCppReply]:
    request = order.request(body.prompt)
    return [request], LlamaCppReply(body, order.model, request)


def _prepare_infill(body: InfillBody, order: Order) -> tuple[list[EngineRequest], LlamaCppReply]:
    others = [File(file.filename, file.text) for file in body.input_extra]
    gap, pool = Gap(body.input_prefix, body.input_suffix, body.prompt, others), order.pool
    prompt = encode_gap(pool.tokenizer, gap, pool.context, True, "input_suffix")
    request = order.request(prompt, ends=ENDS)
    return [request], LlamaCppReply(body, order.model, request)

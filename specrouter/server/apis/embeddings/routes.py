"""`/v1/embeddings` and `/v1/rerank`."""

import base64
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from specrouter.server.answering import json_response
from specrouter.server.apis.embeddings.computing import compute, on_worker, shortened
from specrouter.server.apis.embeddings.schemas import (
    Embeddings,
    EmbeddingsBody,
    Ranking,
    RerankBody,
)
from specrouter.server.apis.embeddings.token_ids import texts_of
from specrouter.server.apis.models import Models
from specrouter.server.apis.reporting import new_id, warned
from specrouter.server.apis.spellings import refuse_unsupported

_SHAPE_AN_INPUT = {"truncate_prompt_tokens", "chat_template"}


def embedding_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/embeddings", response_model=Embeddings)
    async def embeddings(body: EmbeddingsBody, request: Request) -> Response:
        refuse_unsupported(body, _SHAPE_AN_INPUT)
        entry, given, warnings = models.find(body.model, "embed"), body.input, list[str]()
        inputs: Any = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        async with models.using(entry, request) as embedder:
            if not isinstance(inputs[0], str):
                inputs, warnings = await on_worker(embedder, texts_of, inputs, embedder.tokenizer)
            vectors, tokens, cut = await compute(embedder, inputs, request, "input")
        vectors = shortened(vectors, body.dimensions)

        def spelt(vector: Any) -> Any:
            if body.encoding_format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        return await json_response(
            lambda: {
                "object": "list",
                "model": body.model or entry.name,
                "data": [
                    {"object": "embedding", "index": index, "embedding": spelt(vector)}
                    for index, vector in enumerate(vectors)
                ],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
                **warned([*warnings, *cut]),
            }
        )

    @routes.post("/rerank", response_model=Ranking)
    async def rerank(body: RerankBody, request: Request) -> Response:
        """The documents that best answer the query come first."""
        refuse_unsupported(body, _SHAPE_AN_INPUT)
        entry = models.find(body.model, "rerank")
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        async with models.using(entry, request) as reranker:
            pairs = [(body.query, text) for text in texts]
            scores, tokens, cut = await compute(reranker, pairs, request, "documents")
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
        ]
        return await json_response(
            lambda: {
                "id": new_id("rerank-"),
                "model": body.model or entry.name,
                "results": results,
                "usage": {"total_tokens": tokens},
                **warned(cut),
            }
        )

    return routes

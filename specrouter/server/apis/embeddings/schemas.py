"""The bodies of `/v1/embeddings` and `/v1/rerank`, and what the OpenAPI page says of replies."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, StrictInt

from specrouter.server.apis.bodies import Body, List
from specrouter.server.apis.embeddings.computing import MAX_INPUTS

_Several = Field(min_length=1, max_length=MAX_INPUTS)


class EmbeddingsBody(Body):
    """`input` is a text, a list of token ids, or a list of either."""

    model: str | None = None
    input: (
        str
        | Annotated[List[str], _Several]
        | Annotated[List[StrictInt], Field(min_length=1)]
        | Annotated[List[List[StrictInt]], _Several]
    )
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"


class Document(Body):
    text: str


class RerankBody(Body):
    model: str | None = None
    query: str
    documents: Annotated[List[str | Document], _Several]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all.
    return_documents: bool = True


class _Counted(BaseModel):
    model: str
    usage: dict[str, int]
    warnings: list[str] | None = None


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(_Counted):
    object: Literal["list"]
    data: list[Embedding]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(_Counted):
    id: str
    results: list[Ranked]

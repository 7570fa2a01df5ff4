"""`/v1/embeddings`."""

import time
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from omni.client.embedding import embedding_options, embeddings_from, unit_length
from omni.errors import RequestError
from omni.http.fields import parse, prompts_in, read_fields
from omni.http.replies import Json
from omni.http.service import service_of
from omni.http.writer import new_id
from scheduling.capture import FINAL, Layer

router = APIRouter()

MAX_INPUTS = 2048


class EmbeddingRequest(msgspec.Struct):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    layer: Layer = FINAL
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None


@router.post("/v1/embeddings")
async def create_embeddings(request: Request) -> Response:
    service, body = service_of(request), parse(await read_fields(request), EmbeddingRequest)
    info, prompts = service.info, prompts_in(body.input, "input")
    if len(prompts) > MAX_INPUTS:
        raise RequestError(f"input has {len(prompts)} items, and the limit is {MAX_INPUTS}: split it")
    if body.dimensions is not None and not 1 <= body.dimensions <= info.hidden_size:
        raise RequestError(f"dimensions is {body.dimensions}: this model's embeddings allow 1 to {info.hidden_size}")
    options: dict[str, Any] = embedding_options(info, body.layer) | {
        "add_special_tokens": body.add_special_tokens,
        "truncate_prompt_tokens": body.truncate_prompt_tokens,
        "cache_salt": body.cache_salt,
        "stages": [name for name, role in info.stages.items() if role == "generate"][:1] or None,
    }
    results = [result async for result in service.client.map(prompts, **options)]
    if any(len(result.positions) != 1 or len(result.hidden) != 1 for result in results):
        raise RequestError("this pipeline's stages choose what is captured, so it gives no embeddings")
    rows = embeddings_from(info, results)
    if body.dimensions is not None:
        rows = unit_length(rows[:, : body.dimensions])
    vectors = [row.astype("<f4").tobytes() for row in rows] if body.encoding_format == "base64" else rows.tolist()
    num_tokens = sum(len(result.prompt_token_ids or ()) for result in results)
    return Json(
        {
            "id": new_id("embd"),
            "object": "list",
            "created": int(time.time()),
            "model": info.model,
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)],
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }
    )

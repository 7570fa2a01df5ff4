"""The routes that feed the page `/lens`, which shows what each layer would predict."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.responses import Response

from omni.errors import RequestError
from omni.http.core.errors import current_request
from omni.http.core.replies import Json, event_stream
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service
from scheduling.capture import FINAL, Capture, Layer

router = Router()

_TOP_TOKENS = 5
_MAX_TOKENS = 256  # of a prompt, and of a reply: each is a column, and goes through the LM head once a layer
_MAX_IMAGE_TOKENS = 1024
_MAX_CHARS = 256 * _MAX_TOKENS  # a longer text is refused without being tokenized


class LensBody(Body):
    prompt: str
    chat: bool = False
    image: str | None = None  # a data URL. It makes the prompt a chat
    max_tokens: Annotated[int, msgspec.Meta(ge=0, le=_MAX_TOKENS)] = 8


class AttentionBody(Body):
    token_ids: Annotated[list[int], msgspec.Meta(min_length=1, max_length=2 * _MAX_TOKENS)]
    block: int
    head: Annotated[int, msgspec.Meta(ge=0)] | None = None  # None is the mean of all


@router.route("POST", "/lens/stream")
async def stream(service: Service, body: LensBody) -> Response:
    """What each layer predicts at each token, as server-sent events."""
    return event_stream(_events(service, body), done=False)


@router.route("POST", "/lens/attention")
async def attention(service: Service, body: AttentionBody) -> Response:
    """The attention weights of one head, or the mean of a block's, as an array of `[T, T]`."""
    _check_one_model(service)
    request_id = current_request.get().request_id
    weights = (await service.client.attention(body.token_ids, body.block, request_id=request_id))[body.block]
    if body.head is not None and body.head >= len(weights):
        raise RequestError(f"head is {body.head}, and block {body.block} has heads 0 to {len(weights) - 1}")
    return Json({"weights": weights.mean(axis=0) if body.head is None else weights[body.head]})


def _check_one_model(service: Service) -> None:
    if service.info.stages:
        raise RequestError("the lens looks into one model, and this server runs a pipeline")


async def _events(service: Service, body: LensBody) -> AsyncGenerator[dict[str, Any], None]:
    """First what the map will hold, then a column for each token, then why it ended."""
    info = service.info
    _check_one_model(service)
    if len(body.prompt) > _MAX_CHARS:
        raise RequestError(
            f"the prompt has {len(body.prompt)} characters, and the lens shows {_MAX_TOKENS} tokens: shorten it"
        )
    prompt: Any = [{"role": "user", "content": body.prompt}] if body.chat else body.prompt
    options: dict[str, Any] = {}
    if body.image is not None:
        parts = [{"type": "image_url", "image_url": {"url": body.image}}, {"type": "text", "text": body.prompt}]
        prompt, options = [{"role": "user", "content": parts}], {"media_options": {"split": False}}
    token_ids = await service.client.tokenize(prompt, **options)
    prompt_length, limit = len(token_ids), _MAX_TOKENS + _MAX_IMAGE_TOKENS * (body.image is not None)
    if prompt_length > limit:
        raise RequestError(f"the prompt has {prompt_length} tokens, and the lens shows {limit}: shorten it")
    top = _TOP_TOKENS if info.backend != "fake" and info.generates else None
    listed: list[Layer] = [FINAL if layer > info.num_layers else layer for layer in info.layers or ()]
    capture = Capture(listed or "all", include_last=body.max_tokens > 0, lens=top)
    heading = {"model": info.model, "layers": capture.layer_names(info.num_layers), "has_tokens": top is not None}
    heading["heads"] = {str(block): info.heads[f"q.{block}"] for block in info.attention if body.image is None}
    options |= {"max_tokens": body.max_tokens, "capture": capture, "request_id": current_request.get().request_id}
    async with service.client.stream(prompt, **options) as chunks:
        async for chunk in chunks:
            if chunk.prompt_token_ids is not None:  # only now is it sure that the request isn't refused
                yield heading | {"media": msgspec.to_builtins(chunk.media), "system_fingerprint": chunk.weights_id}
            token_ids += chunk.token_ids
            for index, position in enumerate(chunk.positions.tolist()):
                rows = np.stack([rows[index] for rows in chunk.hidden.values()])
                column = await _column(service, token_ids[position], rows, top or 0)
                yield column | {"generated": position >= prompt_length}
            if chunk.finish_reason:
                yield {"finish_reason": chunk.finish_reason}


async def _column(service: Service, token_id: int, rows: np.ndarray, top: int) -> dict[str, Any]:
    """For each layer at one position: the norm, and the top tokens with their probabilities."""
    if not top:
        rows = np.linalg.norm(rows, axis=-1, keepdims=True)
    token_ids = {token_id, *rows[..., :top].astype(int).ravel().tolist()}
    table = await service.spell(token_ids)
    names = {each: table[each].decode(errors="backslashreplace") for each in token_ids}
    cells = [
        {"norm": row[-1], "top": [(names[int(row[k])], row[top + k]) for k in range(top)]} for row in rows.tolist()
    ]
    # The bytes of tokens that hold part of a character, which the page joins with their neighbours'.
    pieces = {name: list(table[each]) for each, name in names.items() if name.encode() != table[each]}
    return {"token": names[token_id], "token_id": token_id, "cells": cells, "pieces": pieces}

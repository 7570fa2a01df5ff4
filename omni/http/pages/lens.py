"""The routes that feed the page `/lens`, which shows what each layer would predict, and why."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from starlette.responses import Response

from omni.errors import RequestError
from omni.http.core.errors import HttpError, current_request
from omni.http.core.replies import Json, event_stream
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service
from omni.program.program import Program
from omni.program.sites import LOGITS
from omni.program.tracing import Sites
from scheduling.capture import FINAL, Capture, Layer

router = Router()

_TOP_TOKENS = 5
_MAX_TOKENS = 256  # of a prompt, and of a reply: each is a column, and goes through the LM head once a layer
_MAX_IMAGE_TOKENS = 1024
_MAX_CHARS = 256 * _MAX_TOKENS  # a longer text is refused without being tokenized
_LOGPROB = "logprob"


class LensBody(Body):
    prompt: str
    chat: bool = False
    image: str | None = None  # a data URL. It makes the prompt a chat
    max_tokens: Annotated[int, msgspec.Meta(ge=0, le=_MAX_TOKENS)] = 8


class _RunBody(Body, kw_only=True):
    system_fingerprint: str | None = None  # of the run that gave the token ids


class AttentionBody(_RunBody):
    token_ids: Annotated[list[int], msgspec.Meta(min_length=1, max_length=2 * _MAX_TOKENS)]
    block: int
    head: Annotated[int, msgspec.Meta(ge=0)] | None = None  # None is the mean of all


class AttributionBody(_RunBody):
    token_ids: Annotated[list[int], msgspec.Meta(min_length=2)]
    # These two are those of a run with an image, which its token ids don't hold.
    prompt: str = ""
    image: str | None = None


class _Prompt(NamedTuple):
    content: Any
    options: dict[str, Any]
    token_ids: list[int]


@router.route("GET", "/lens/model")
async def model(service: Service) -> Response:
    """The model's name, and whether it reads images."""
    _check_one_model(service)
    return Json(_about_model(service))


@router.route("POST", "/lens/stream")
async def stream(service: Service, body: LensBody) -> Response:
    """What each layer predicts at each token, as server-sent events."""
    return event_stream(_events(service, body), done=False)


@router.route("POST", "/lens/attention")
async def attention(service: Service, body: AttentionBody) -> Response:
    """The attention weights of one head, or the mean of a block's, as an array of `[T, T]`."""
    _check_one_model(service)
    request_id = current_request.get().request_id
    async with _on_weights_of(service, body):
        weights = (await service.client.attention(body.token_ids, body.block, request_id=request_id))[body.block]
    if body.head is not None and body.head >= len(weights):
        raise RequestError(f"head is {body.head}, and block {body.block} has heads 0 to {len(weights) - 1}")
    return Json({"weights": weights.mean(axis=0) if body.head is None else weights[body.head]})


@router.route("POST", "/lens/attribution")
async def attribution(service: Service, body: AttributionBody) -> Response:
    """The last token's log-probability, and its gradient times each state before it, as `[layers, T - 1]`."""
    info, (*earlier, token_id) = service.info, body.token_ids
    _check_one_model(service)
    if info.reruns is None:
        advice = "serve a model that has them, on --backend native"
        raise RequestError(f"this server offers no gradients, which attribution needs: {advice}")
    if not info.generates:
        raise RequestError("attribution explains a token's probability, and this model has no LM head to give one")
    if not 0 <= token_id < info.vocab_size:
        raise RequestError(f"the token id {token_id} is out of range: this model has ids 0 to {info.vocab_size - 1}")
    prompt = _Prompt(earlier, {}, earlier) if body.image is None else await _read(service, body.prompt, body.image)
    if (length := len(body.token_ids)) > (limit := 2 * _MAX_TOKENS + _MAX_IMAGE_TOKENS * (body.image is not None)):
        raise RequestError(f"token_ids has {length} tokens, and the lens shows {limit}: shorten it")
    async with _on_weights_of(service, body):
        return Json(await _effects_on(service, prompt, earlier, token_id))


@contextlib.asynccontextmanager
async def _on_weights_of(service: Service, run: _RunBody) -> AsyncIterator[None]:
    """Checks afterwards, since an update may come meanwhile. That also explains why another model refused."""
    try:
        yield
    finally:
        if run.system_fingerprint not in (None, (await service.client.info()).weights_id):
            raise HttpError(409, "the server's weights have changed since this run: run it again", "weights_changed")


async def _effects_on(service: Service, prompt: _Prompt, earlier: list[int], token_id: int) -> dict[str, Any]:
    """If the prompt is shorter than the `earlier` tokens, the model has to write the rest again."""
    layers, num_written = range(service.info.num_layers + 1), max(0, len(earlier) - len(prompt.token_ids))
    options = prompt.options | {
        "max_tokens": num_written,
        "temperature": 0,
        "program": _logprob_of(token_id, len(earlier) - 1),
        "capture": Capture([*layers, _LOGPROB], range(len(earlier)), num_written > 0, gradient_of=_LOGPROB),
        "request_id": current_request.get().request_id,
    }
    effects, logprobs = np.zeros((len(layers), len(earlier)), np.float32), []
    token_ids = list(prompt.token_ids)
    async with service.client.stream(prompt.content, **options) as chunks:
        async for chunk in chunks:  # one at a time, since all the rows may take hundreds of MB
            token_ids += chunk.token_ids
            if len(chunk.positions):
                logprobs += chunk.hidden[_LOGPROB][:, 0].tolist()
                effects[:, chunk.positions] = [(chunk.gradients[at] * chunk.hidden[at]).sum(axis=1) for at in layers]
    if token_ids[: len(earlier)] != earlier:
        raise RequestError("the model's likeliest reply to this image isn't the one in token_ids: run it again")
    if len(logprobs) < len(earlier):
        raise RequestError(f"the request ended with the reason {chunk.finish_reason!r}, before its gradients came")
    return {"logprob": logprobs[-1], "effects": effects}


def _logprob_of(token_id: int, position: int) -> Program:
    def logprob(sites: Sites) -> None:
        shifted = sites[LOGITS] - sites[LOGITS].max(-1, keepdims=True)
        sites[_LOGPROB] = shifted[:, token_id] - np.log(np.exp(shifted).sum(-1))

    return Program(logprob, [position])


def _about_model(service: Service) -> dict[str, Any]:
    return {"model": service.info.model, "reads_images": "image" in service.info.media}


def _check_one_model(service: Service) -> None:
    if service.info.stages:
        raise RequestError("the lens looks into one model, and this server runs a pipeline")
    if service.info.encoder is not None:
        raise RequestError("the lens shows one run of tokens, and this model is an encoder-decoder, which has two")


async def _read(service: Service, text: str, image: str | None, *, as_chat: bool = False) -> _Prompt:
    if len(text) > _MAX_CHARS:
        raise RequestError(
            f"the prompt has {len(text)} characters, and the lens shows {_MAX_TOKENS} tokens: shorten it"
        )
    content: Any = [{"role": "user", "content": text}] if as_chat else text
    options: dict[str, Any] = {}
    if image is not None:
        parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": text}]
        content, options = [{"role": "user", "content": parts}], {"media_options": {"split": False}}
    token_ids = await service.client.tokenize(content, **options)
    if len(token_ids) > (limit := _MAX_TOKENS + _MAX_IMAGE_TOKENS * (image is not None)):
        raise RequestError(f"the prompt has {len(token_ids)} tokens, and the lens shows {limit}: shorten it")
    return _Prompt(content, options, token_ids)


async def _events(service: Service, body: LensBody) -> AsyncGenerator[dict[str, Any], None]:
    """First what the map will hold, then a column for each token, then why it ended."""
    info = service.info
    _check_one_model(service)
    prompt, options, token_ids = await _read(service, body.prompt, body.image, as_chat=body.chat)
    prompt_length = len(token_ids)
    top = _TOP_TOKENS if info.backend != "fake" and info.generates else None
    listed: list[Layer] = [FINAL if layer > info.num_layers else layer for layer in info.layers or ()]
    capture = Capture(listed or "all", include_last=body.max_tokens > 0, lens=top)
    heading = _about_model(service) | {"layers": capture.layer_names(info.num_layers), "has_tokens": top is not None}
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

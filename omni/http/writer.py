"""What the replies of completions and chats share, whole or streamed."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Response

from omni.client.chunks import Chunk, check_not_filtered
from omni.errors import ServerError
from omni.http.choices import Choices
from omni.http.errors import HttpError
from omni.http.generation import OpenAiGeneration
from omni.http.held import joined
from omni.http.json_text import json_list
from omni.http.logprobs import LogprobWriter
from omni.http.replies import Events, Json
from omni.http.service import Service
from scheduling.monitors import FILTERED

_INCOMPLETE_REASONS = {"length": "max_output_tokens", FILTERED: "content_filter"}


def new_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def incomplete_details(finish_reason: str) -> dict[str, str | None]:
    """Why a response was cut short, in the words of OpenAI's Responses and Realtime APIs, and in ours."""
    return {"reason": _INCOMPLETE_REASONS.get(finish_reason), "finish_reason": finish_reason}


def hidden_states(chunk: Chunk) -> dict[str, Any]:
    """The field that `capture` adds to a reply, if it was asked for."""
    if not chunk.hidden:
        return {}
    layers = {str(layer): rows for layer, rows in chunk.hidden.items()}
    return {"hidden_states": {"positions": chunk.positions.tolist(), "layers": layers}}


class ChoiceWriter:
    """Turns one choice's chunks into JSON. A whole reply is written as one chunk."""

    whole_object: str
    streamed_object: str
    reply_fields: tuple[str, ...] = ()  # those that belong beside `choices`, not inside one

    def __init__(self, service: Service, body: OpenAiGeneration) -> None:
        self._common = body
        self._logprobs = LogprobWriter(
            service.vocabulary, by_id=body.names_tokens_by_id, listed_ids=body.logprob_token_ids
        )
        self._prompt_token_ids: list[int] = []
        self._num_scored = 0

    async def write(self, chunk: Chunk) -> dict[str, Any]:
        body = self._common
        self._prompt_token_ids = chunk.prompt_token_ids or self._prompt_token_ids
        scored_ids = self._prompt_token_ids[self._num_scored : self._num_scored + len(chunk.prompt_logprobs)]
        self._num_scored += len(scored_ids)
        choice = await self._content(chunk, scored_ids) | hidden_states(chunk)
        if chunk.transcripts:
            choice["input_transcripts"] = chunk.transcripts
        if chunk.media and body.capture is not None:
            choice["media"] = msgspec.to_builtins(chunk.media)
        if body.return_token_ids:
            choice |= {"token_ids": chunk.token_ids, "prompt_token_ids": chunk.prompt_token_ids}
        if body.prompt_logprobs is not None and scored_ids:
            entries = await self._logprobs.for_prompt(scored_ids, chunk.prompt_logprobs, body.prompt_logprobs)
            choice["prompt_logprobs"] = entries
        return choice

    async def _content(self, chunk: Chunk, scored_ids: list[int]) -> dict[str, Any]:
        """`scored_ids` are the prompt tokens that `chunk.prompt_logprobs` is about."""
        raise NotImplementedError


async def respond(
    service: Service, reply_id: str, body: OpenAiGeneration, choices: Choices, writers: Sequence[ChoiceWriter]
) -> Response:
    kind = writers[0].streamed_object if body.stream else writers[0].whole_object
    head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": body.lora or service.info.model}

    def reply(written: list[dict[str, Any]]) -> dict[str, Any]:
        lifted = {name: each.pop(name) for name in writers[0].reply_fields for each in written if name in each}
        return {**head, "choices": written, **lifted}

    async def events() -> AsyncGenerator[dict[str, Any], None]:
        wanted = body.stream_options
        async with aclosing(choices.chunks()) as chunks:
            async for index, chunk in chunks:
                event = reply([{"index": index, **await writers[index].write(chunk)}])
                if wanted.include_usage or wanted.continuous_usage_stats:
                    event["usage"] = choices.usage() if wanted.continuous_usage_stats else None
                yield event
        if wanted.include_usage:
            yield reply([]) | {"usage": choices.usage()}

    if body.stream:
        return Events(events())
    states = service.states if choices.count == 1 and body.capture is None else None
    if states is not None:
        choices.add_options(capture=states.capture)
    if "prompt_logprobs" in writers[0].reply_fields:
        choices.score_prompt_once()
    written, extra = [], {}
    for index, parts in enumerate(await choices.collect()):
        result = await joined(parts)
        if states is not None:
            check_not_filtered([result])  # its file would lack rows
            try:
                extra["kv_transfer_params"] = await states.save(result)
            except ServerError as error:
                raise HttpError(503, str(error)) from None
            result.hidden = {}
        written.append({"index": index, **await writers[index].write(result)})
    return Json(reply(written) | {"choices": await json_list(written), "usage": choices.usage(), **extra})

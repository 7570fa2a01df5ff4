"""What the replies of completions and chats share, whole or streamed."""

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response

from omni.client.chunks import Chunk, check_not_filtered
from omni.errors import ServerError
from omni.http.core.choices import Choices
from omni.http.core.errors import HttpError
from omni.http.core.generation import OpenAiGeneration
from omni.http.core.logprobs import LogprobWriter
from omni.http.core.memory import joined
from omni.http.core.replies import Json, event_stream, hidden_states, json_list
from omni.http.core.service import Service
from omni.http.core.turn_events import Reply
from omni.http.openai.routed_experts import RoutedExperts
from scheduling.delivery.chunks import FILTERED

_INCOMPLETE_REASONS = {"length": "max_output_tokens", FILTERED: "content_filter"}


def incomplete_details(finish_reason: str) -> dict[str, str | None]:
    """Why a response was cut short, in the words of OpenAI's Responses and Realtime APIs, and in ours."""
    return {"reason": _INCOMPLETE_REASONS.get(finish_reason), "finish_reason": finish_reason}


def usage_of(reply: Reply) -> dict[str, Any]:
    """In the words of those two APIs."""
    counts = {"input_tokens": reply.num_prompt_tokens, "output_tokens": reply.num_tokens}
    return counts | {"total_tokens": sum(counts.values())}


class ChoiceWriter:
    """Turns one choice's chunks into JSON. A whole reply is written as one chunk."""

    whole_object: str
    streamed_object: str
    reply_fields: tuple[str, ...] = ()  # those that belong beside `choices`, not inside one

    def __init__(self, service: Service, body: OpenAiGeneration) -> None:
        self._body = body
        self._logprobs = LogprobWriter(service, by_id=body.names_tokens_by_id, listed_ids=body.logprob_token_ids)
        self._prompt_token_ids: list[int] = []
        self._num_scored = 0
        self._routed = RoutedExperts(service, body) if RoutedExperts.is_wanted(service, body) else None

    async def write(self, chunk: Chunk) -> dict[str, Any]:
        body = self._body
        self._prompt_token_ids = chunk.prompt_token_ids or self._prompt_token_ids
        scored_ids = self._prompt_token_ids[self._num_scored : self._num_scored + len(chunk.prompt_logprobs)]
        self._num_scored += len(scored_ids)
        routed = {} if self._routed is None else {"routed_experts": self._routed.take(chunk)}
        choice = await self._content(chunk, scored_ids) | hidden_states(chunk) | routed
        if chunk.transcripts:
            choice["input_transcripts"] = chunk.transcripts
        if chunk.media and body.capture is not None:
            choice["media"] = msgspec.to_builtins(chunk.media)
        if body.return_token_ids:
            choice |= {"token_ids": chunk.token_ids, "prompt_token_ids": chunk.prompt_token_ids}
            choice |= {"encoder_token_ids": chunk.encoder_token_ids} if chunk.encoder_token_ids else {}
        if body.prompt_logprobs is not None and scored_ids:
            choice["prompt_logprobs"] = await self._logprobs.for_prompt(
                scored_ids, chunk.prompt_logprobs, chunk.prompt_ranks, body.prompt_logprobs
            )
        return choice

    async def _content(self, chunk: Chunk, scored_ids: list[int]) -> dict[str, Any]:
        """`scored_ids` are the prompt tokens that `chunk.prompt_logprobs` is about."""
        raise NotImplementedError


async def respond(
    service: Service,
    body: OpenAiGeneration,
    choices: Choices,
    writers: Sequence[ChoiceWriter],
    head: Mapping[str, Any] = {},
) -> Response:
    """`head` has further fields for the whole reply, or for each event."""
    if RoutedExperts.is_wanted(service, body):
        choices.options["capture"] = RoutedExperts.capture(service, body.capture)
    kind = writers[0].streamed_object if body.stream else writers[0].whole_object
    model = body.lora or service.info.model
    head = {"id": choices.reply_id, "object": kind, "created": int(time.time()), "model": model, **head}

    def reply(written: list[dict[str, Any]]) -> dict[str, Any]:
        lifted = {name: each.pop(name) for name in writers[0].reply_fields for each in written if name in each}
        return {**head, "system_fingerprint": choices.weights_id, "choices": written, **lifted}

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
        return event_stream(events())
    states = service.states if choices.count == 1 and "capture" not in choices.options else None
    if states is not None:
        choices.options["capture"] = states.capture
    choices.scores_prompt_once = "prompt_logprobs" in writers[0].reply_fields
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

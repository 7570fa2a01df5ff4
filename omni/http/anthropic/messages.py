"""`/v1/messages` and its `count_tokens`."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from starlette.responses import Response

from omni.chat.history import parsed_arguments
from omni.http.anthropic.message_input import CountRequest, MessagesRequest
from omni.http.core.bodies import Fields
from omni.http.core.choices import Choices
from omni.http.core.errors import Report, new_id, report
from omni.http.core.memory import joined
from omni.http.core.replies import Json, event_stream, hidden_states
from omni.http.core.routing import Router
from omni.http.core.service import Service
from omni.http.core.turn_events import Closed, Event, Grew, Item, Opened, Reply
from scheduling.delivery.chunks import FILTERED

router = Router()

PATH = "/v1/messages"
_DELTAS = {"thought": ("thinking", "thinking"), "text": ("text", "text"), "call": ("input_json", "partial_json")}
_ERROR_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


@router.route("POST", PATH)
async def create_message(service: Service, body: MessagesRequest) -> Response:
    """Anthropic's Messages API, with `capture` and `steer`."""
    choices = body.turn().choices(service, new_id("msg"), fit_max_tokens=True)
    writer = _Writer(service, body, choices)
    if body.stream:
        return event_stream(writer.events(), done=False, named=True)
    result = await joined((await choices.collect())[0])
    list(writer.reply.push(result))
    return Json(writer.message() | await writer.ending(result.token_ids) | hidden_states(result))


@router.route("POST", f"{PATH}/count_tokens")
async def count_tokens(service: Service, body: CountRequest) -> Response:
    """How many tokens a request's prompt has."""
    (chat := body.chat()).check_size(service)
    return Json({"input_tokens": len(await service.client.tokenize(chat.messages, **chat.options(service)))})


def error_body(failure: Report) -> Fields:
    kind = "api_error" if failure.status >= 500 else _ERROR_KINDS.get(failure.status, failure.error["type"])
    details = {"details": {"error_code": code}} if (code := failure.error["code"]) else {}
    return {"type": "error", "error": {"type": kind, "message": failure.error["message"], **details}}


class _Writer:
    def __init__(self, service: Service, body: MessagesRequest, choices: Choices) -> None:
        self.reply = Reply()
        self._service, self._body, self._choices = service, body, choices

    def message(self) -> Fields:
        head: Fields = {
            "id": self._choices.reply_id,
            "type": "message",
            "model": self._body.lora or self._service.info.model,
            "system_fingerprint": self._choices.weights_id,
        }
        content = list(map(_block, self.reply.items))
        return head | {"role": "assistant", "content": content, "usage": self._usage()} | _stopped(None)

    async def ending(self, token_ids: list[int]) -> Fields:
        reply = self.reply
        if reply.finish_reason != "stop":
            cut_by = "max_tokens" if reply.num_tokens >= self._body.max_tokens else "model_context_window_exceeded"
            return _stopped("refusal" if reply.finish_reason == FILTERED else cut_by)
        if reply.calls:
            return _stopped("tool_use")
        text = await self._service.client.detokenize(token_ids) if self._body.stop_sequences else ""
        found = min((each for each in self._body.stop_sequences if each in text), key=text.index, default=None)
        return _stopped("end_turn" if found is None else "stop_sequence", found)

    async def events(self) -> AsyncGenerator[Fields, None]:
        """States go in an event of the chunk that they came with."""
        token_ids: list[int] = []
        has_started = False
        try:
            async with aclosing(self._choices.chunks()) as chunks:
                async for _, chunk in chunks:
                    if not has_started:
                        has_started = True
                        yield {"type": "message_start", "message": self.message()}
                    token_ids += chunk.token_ids
                    events = [each for event in self.reply.push(chunk) for each in _translated(event)]
                    states = hidden_states(chunk) if len(chunk.positions) else {}
                    if states and not events:  # not a ping, which clients drop
                        events = [{"type": "message_delta", "delta": _stopped(None), "usage": self._usage()}]
                    for index, event in enumerate(events):
                        yield event if index else event | states
            yield {"type": "message_delta", "delta": await self.ending(token_ids), "usage": self._usage()}
            yield {"type": "message_stop"}
        except Exception as error:
            if not has_started:
                raise
            yield error_body(report(error))

    def _usage(self) -> Fields:
        return {"input_tokens": self._choices.num_prompt_tokens, "output_tokens": self._choices.num_generated_tokens}


def _stopped(reason: str | None, sequence: str | None = None) -> Fields:
    return {"stop_reason": reason, "stop_sequence": sequence}


def _block(item: Item) -> Fields:
    if item.kind == "call":
        return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": parsed_arguments(item.text)}
    if item.kind == "thought":
        return {"type": "thinking", "thinking": item.text, "signature": ""}
    return {"type": "text", "text": item.text}


def _translated(event: Event) -> Iterator[Fields]:
    match event:
        case Opened(item):
            yield {"type": "content_block_start", "index": item.index, "content_block": _block(item)}
        case Grew(item, delta):
            kind, field = _DELTAS[item.kind]
            yield {"type": "content_block_delta", "index": item.index, "delta": {"type": f"{kind}_delta", field: delta}}
        case Closed(item):
            yield {"type": "content_block_stop", "index": item.index}

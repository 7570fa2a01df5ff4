"""`/v1/responses`: OpenAI's Responses API."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

import msgspec
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.errors import new_id, report
from omni.http.core.memory import joined
from omni.http.core.pacing import pause
from omni.http.core.replies import Json, event_stream, hidden_states
from omni.http.core.routing import Router
from omni.http.core.service import Service
from omni.http.core.store import item_id_in
from omni.http.core.turn_events import Closed, Event, Grew, Item, Opened, Reply
from omni.http.openai.response_input import ResponsesRequest, messages_from
from omni.http.openai.writer import incomplete_details, usage_of
from omni.tokenizer.chat_template import Message

router = Router()

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


@router.route("POST", "/v1/responses")
async def create_response(service: Service, body: ResponsesRequest) -> Response:
    """OpenAI's Responses API, with `capture` and `steer`."""
    writer = _Writer(service, body, await _conversation(service, body))
    if body.stream:
        return event_stream(_numbered(writer.events()), done=False, named=True)
    result = await joined((await writer.choices.collect())[0])
    list(writer.push(result))
    return Json(writer.response | hidden_states(result))


@router.route("GET", "/v1/responses/{response_id}")
async def retrieve_response(service: Service, request: Request, response_id: str) -> Response:
    """A stored response."""
    if request.query_params.get("stream", "false") != "false":
        raise RequestError("a stored response can't be streamed again: leave `stream` out")
    return Response(service.responses.get(response_id).response, media_type="application/json")


@router.route("DELETE", "/v1/responses/{response_id}")
async def delete_response(service: Service, response_id: str) -> Response:
    """Forgets a stored response."""
    service.responses.delete(response_id)
    return Json({"id": response_id, "object": "response.deleted", "deleted": True})


async def _conversation(service: Service, body: ResponsesRequest) -> list[Message]:
    """Without the instructions, which don't carry over."""
    earlier: list[Message] = []
    if body.previous_response_id is not None:
        earlier = msgspec.json.decode(service.responses.get(body.previous_response_id).messages)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not (earlier or items or body.instructions):
        raise RequestError("input is empty: give a text, or a list of items")
    return earlier + messages_from([await _resolved(service, item) for item in items])


async def _resolved(service: Service, item: dict[str, Any]) -> dict[str, Any]:
    match item:
        case {"id": str(item_id)} if item.get("type") == "item_reference" or item.keys() == {"id"}:
            await pause()
            return service.responses.item(item_id)
    return item


async def _numbered(events: AsyncGenerator[Fields, None]) -> AsyncGenerator[Fields, None]:
    numbers = itertools.count()
    async with aclosing(events):
        async for event in events:
            yield event | {"sequence_number": next(numbers)}


class _Writer:
    def __init__(self, service: Service, body: ResponsesRequest, messages: list[Message]) -> None:
        self.choices = body.turn(messages).choices(service, new_id("resp"))
        self._store, self._messages, self._reply = service.responses, messages, Reply()
        self._call_fields = body.call_fields()
        self._summarizes = body.reasoning.summary is not None  # with the whole thought: some clients show only that
        self.response: Fields = {
            "id": self.choices.reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.lora or service.info.model,
            "status": "in_progress",
            "output": [],
            "store": body.store,
            **body.echoed(),
        }

    def push(self, chunk: Chunk) -> Iterator[Fields]:
        self.response["system_fingerprint"] = self.choices.weights_id
        for event in self._reply.push(chunk):
            place = {"item_id": self._id_of(event.item), "output_index": event.item.index}
            yield from ({"type": f"response.{kind}", **place, **fields} for kind, fields in self._translated(event))
        if chunk.finish_reason is not None:
            self._finish(chunk.finish_reason)

    async def events(self) -> AsyncGenerator[Fields, None]:
        """States go in an event of the chunk that they came with."""
        async with aclosing(self.choices.chunks()) as chunks:
            _, chunk = await anext(chunks)  # first, so that a refusal is a 400
            opening = dict(self.response)
            for kind in ("created", "in_progress"):
                yield {"type": f"response.{kind}", "response": opening}
            try:
                while True:
                    states = hidden_states(chunk) if len(chunk.positions) else {}
                    for event in self.push(chunk):
                        yield event | states
                        states = {}
                    if states:
                        yield {"type": "response.in_progress", "response": opening, **states}
                    if chunk.finish_reason is not None:
                        break
                    _, chunk = await anext(chunks)
                await anext(chunks, None)  # so that it counts as finished
            except Exception as error:
                failure = {"code": "server_error", "message": report(error).error["message"]}
                self.response |= {"status": "failed", "error": failure, "store": False, "output": self._output()}
        yield {"type": f"response.{self.response['status']}", "response": self.response}

    def _translated(self, event: Event) -> Iterator[tuple[str, Fields]]:
        item, kind = event.item, _TEXT_EVENTS[event.item.kind]
        # Each text that the item holds: the names of its events, and its place.
        texts: list[tuple[str, str, str, Fields]] = []
        if item.kind != "call":
            texts.append((kind, "content", "content_part", {"logprobs": []}))
        if item.kind == "thought" and self._summarizes:
            texts.append(("reasoning_summary_text", "summary", "reasoning_summary_part", {}))
        match event:
            case Opened():
                whole = self._described(item, "in_progress")
                yield "output_item.added", {"item": whole | {field: [] for _, field, *_ in texts}}
                for _, field, part, _ in texts:
                    yield f"{part}.added", {f"{field}_index": 0, "part": whole[field][0]}
            case Grew(delta=delta):
                if item.kind == "call" and not self._is_custom(item):
                    yield f"{kind}.delta", {"delta": delta}
                for name, field, _, extras in texts:
                    yield f"{name}.delta", {f"{field}_index": 0, "delta": delta, **extras}
            case Closed():
                whole = self._described(item)
                if self._is_custom(item):
                    yield "custom_tool_call_input.delta", {"delta": whole["input"]}
                    yield "custom_tool_call_input.done", {"input": whole["input"]}
                elif item.kind == "call":
                    yield f"{kind}.done", {"name": whole["name"], "arguments": item.text}
                for name, field, part, extras in texts:
                    yield f"{name}.done", {f"{field}_index": 0, "text": item.text, **extras}
                    yield f"{part}.done", {f"{field}_index": 0, "part": whole[field][0]}
                yield "output_item.done", {"item": whole}

    def _is_custom(self, item: Item) -> bool:
        return "type" in self._call_fields.get(item.name, ())

    def _id_of(self, item: Item) -> str:
        return item_id_in(self.choices.reply_id, _ID_PREFIXES[item.kind], item.index)

    def _described(self, item: Item, status: str | None = None) -> Fields:
        head = {"id": self._id_of(item), "status": status or ("completed" if item.is_whole else "incomplete")}
        part = {"type": _TEXT_EVENTS[item.kind], "text": item.text}
        if item.kind == "call":
            call = {"type": "function_call", **head, "call_id": item.call_id, "name": item.name}
            call |= self._call_fields.get(item.name, {})
            if self._is_custom(item):
                arguments = from_json(item.text.strip() or "{}", allow_partial="trailing-strings")
                return call | {"input": arguments.get("input", "")}
            return call | {"arguments": item.text}
        if item.kind == "thought":
            summary = [part | {"type": "summary_text"}] if self._summarizes else []
            return {"type": "reasoning", **head, "summary": summary, "content": [part]}
        return {"type": "message", **head, "role": "assistant", "content": [part | {"annotations": [], "logprobs": []}]}

    def _output(self) -> list[Fields]:
        return list(map(self._described, self._reply.items))

    def _finish(self, reason: str) -> None:
        usage = usage_of(self._reply) | {
            # OpenAI's types require these, and they aren't counted for each request.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        status, details = ("completed", None) if reason == "stop" else ("incomplete", incomplete_details(reason))
        self.response |= {"status": status, "incomplete_details": details, "usage": usage, "output": self._output()}
        if self.response["store"]:
            self.response["store"] = self._store.put(self.response, [*self._messages, self._reply.message()])

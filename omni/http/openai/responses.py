"""`/v1/responses`: OpenAI's Responses API, as a translation to and from a chat."""

import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.choices import Choices
from omni.http.core.errors import new_id, report
from omni.http.core.memory import joined
from omni.http.core.pacing import pause
from omni.http.core.replies import Json, event_stream, hidden_states
from omni.http.core.routing import Router
from omni.http.core.service import Service
from omni.http.core.store import item_id_in
from omni.http.core.tool_calls import CallReader, Message
from omni.http.openai.chat import ChatRequest, open_chat
from omni.http.openai.response_input import SHARED_FIELDS, ResponsesRequest, messages_from
from omni.http.openai.writer import incomplete_details

router = Router()

Event = dict[str, Any]

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_CUT_CALL = ("function_call", "incomplete")  # its arguments are no JSON


class Output:
    """A response's output items, and the events that report them as they grow.

    One item is open at a time. An event must be sent before the next is made, since items change in place.
    """

    def __init__(
        self, calls: CallReader, response_id: str, call_names: Mapping[str, dict[str, str]], *, summarizes: bool = False
    ) -> None:
        """If it `summarizes`, a thought is its own summary too, since some clients show only that."""
        self.items: list[dict[str, Any]] = []
        self._calls = calls
        self.response_id = response_id
        self._call_names = call_names
        self._summarizes = summarizes
        self._open: dict[str, Any] | None = None

    def push(self, chunk: Chunk) -> Iterator[Event]:
        text, calls = self._calls.push(chunk.text, last=chunk.finish_reason is not None)
        yield from self._write("reasoning", chunk.reasoning)
        if self._summarizes and chunk.reasoning:
            yield from self._write_summary(chunk.reasoning)
        # The rest of an open call comes before any text that follows it.
        rest = [call for call in calls if "id" not in call]
        for call in rest:
            yield from self._write_call(call)
        yield from self._write("message", text)
        for call in calls[len(rest) :]:
            yield from self._write_call(call)

    def close(self, status: str = "completed") -> Iterator[Event]:
        if (item := self._open) is None:
            return
        if item["type"] == "function_call":
            yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            [part] = item["content"]
            yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._event("content_part.done", content_index=0, part=part)
        for part in item.get("summary", ()):
            yield self._event("reasoning_summary_text.done", summary_index=0, text=part["text"])
            yield self._event("reasoning_summary_part.done", summary_index=0, part=part)
        item["status"], self._open = status, None
        yield self._event("output_item.done", item=item)

    def _begin(self, kind: str, prefix: str, **fields: Any) -> Iterator[Event]:
        yield from self.close()
        item_id = item_id_in(self.response_id, prefix, len(self.items))
        self._open = {"type": kind, "id": item_id, "status": "in_progress", **fields}
        self.items.append(self._open)
        yield self._event("output_item.added", item=self._open)

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if not text:
            return
        if self._open is None or self._open["type"] != kind:
            if kind == "message":
                yield from self._begin(kind, "msg", role="assistant", content=[])
            else:
                yield from self._begin(kind, "rs", summary=[], content=[])
            extras: dict[str, Any] = {"annotations": [], "logprobs": []} if kind == "message" else {}
            self.items[-1]["content"].append(part := {"type": _PART_TYPES[kind], "text": "", **extras})
            yield self._event("content_part.added", content_index=0, part=part)
        self.items[-1]["content"][0]["text"] += text
        yield self._event(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, logprobs=[])

    def _write_summary(self, text: str) -> Iterator[Event]:
        if not (summary := self.items[-1]["summary"]):
            summary.append({"type": "summary_text", "text": ""})
            yield self._event("reasoning_summary_part.added", summary_index=0, part=summary[0])
        summary[0]["text"] += text
        yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _write_call(self, delta: dict[str, Any]) -> Iterator[Event]:
        function = delta["function"]
        if "id" in delta:
            names = self._call_names.get(function["name"], {"name": function["name"]})
            yield from self._begin("function_call", "fc", call_id=delta["id"], **names, arguments="")
        if function["arguments"]:
            self.items[-1]["arguments"] += function["arguments"]
            yield self._event("function_call_arguments.delta", delta=function["arguments"])

    def _event(self, kind: str, **fields: Any) -> Event:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return {"type": f"response.{kind}", **place, **fields}


@router.route("POST", "/v1/responses")
async def create_response(service: Service, body: ResponsesRequest, fields: Fields) -> Response:
    """OpenAI's Responses API, with `capture` and `steer`."""
    messages = await _conversation(service, body)
    as_chat = {name: fields[name] for name in SHARED_FIELDS if name in fields} | body.chat_fields(messages)
    chat, choices = await open_chat(service, ChatRequest.parse(as_chat), as_chat, reply_id := new_id("resp"))
    output = Output(chat.reader(), reply_id, body.call_names(), summarizes=body.reasoning.summary is not None)
    writer = _Writer(service, body, messages, choices, output)
    if body.stream:
        return event_stream(writer.events(), done=False, named=True)
    result = await joined((await choices.collect())[0])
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


class _Writer:
    def __init__(
        self, service: Service, body: ResponsesRequest, messages: list[Message], choices: Choices, output: Output
    ) -> None:
        self._store = service.responses
        self._messages = messages
        self._choices = choices
        self._output = output
        self.response: dict[str, Any] = {
            "id": output.response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.lora or service.info.model,
            "status": "in_progress",
            "output": output.items,
            "store": body.store,
            **body.echoed(),
        }

    def push(self, chunk: Chunk) -> Iterator[Event]:
        yield from self._output.push(chunk)
        if chunk.finish_reason is not None:
            status = "completed" if chunk.finish_reason == "stop" else "incomplete"
            yield from self._output.close(status)
            self._finish(status, chunk.finish_reason)

    async def events(self) -> AsyncGenerator[Event, None]:
        """States go in an event of the chunk that they came with."""
        async with aclosing(self._choices.chunks()) as chunks:
            _, chunk = await anext(chunks)  # first, so that a refusal is a 400
            for kind in ("created", "in_progress"):
                yield {"type": f"response.{kind}", "response": self.response}
            try:
                while True:
                    states = hidden_states(chunk) if len(chunk.positions) else {}
                    for event in self.push(chunk):
                        yield event | states
                        states = {}
                    if states:
                        yield {"type": "response.in_progress", "response": self.response | {"output": []}, **states}
                    if chunk.finish_reason is not None:
                        break
                    _, chunk = await anext(chunks)
                await anext(chunks, None)  # so that it counts as finished
            except Exception as error:
                failure = {"code": "server_error", "message": report(error).error["message"]}
                self.response |= {"status": "failed", "error": failure, "store": False}
        yield {"type": f"response.{self.response['status']}", "response": self.response}

    def _finish(self, status: str, reason: str) -> None:
        counts = self._choices.usage()
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "output_tokens": counts["completion_tokens"],
            "total_tokens": counts["total_tokens"],
            # OpenAI's types require these, and they aren't counted for each request.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        details = None if reason == "stop" else incomplete_details(reason)
        self.response |= {"status": status, "incomplete_details": details, "usage": usage}
        if self.response["store"]:
            whole = [item for item in self._output.items if (item["type"], item["status"]) != _CUT_CALL]
            self.response["store"] = self._store.put(self.response, self._messages + messages_from(whole))

"""`/v1/responses`."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.chat import open_chat
from omni.http.choices import Choices
from omni.http.errors import report
from omni.http.fields import parse, read_fields
from omni.http.held import joined
from omni.http.replies import Events, Json
from omni.http.responses.history import Message, messages_from
from omni.http.responses.output import Event, Output
from omni.http.responses.request import SHARED_FIELDS, SWITCHED_OFF, ResponsesRequest
from omni.http.service import Service, service_of
from omni.http.writer import hidden_states, incomplete_details, new_id

router = APIRouter()

_CUT_CALL = ("function_call", "incomplete")  # its arguments are no JSON


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    service = service_of(request)
    fields = await service.with_adapter(await read_fields(request))
    body = parse(fields, ResponsesRequest, SWITCHED_OFF)
    messages = _conversation(service, body)
    shared = {name: fields[name] for name in SHARED_FIELDS if name in fields}
    _, chat, choices = await open_chat(service, shared | body.chat_fields(messages), reply_id := new_id("resp"))
    writer = _Writer(service, reply_id, body, messages, choices, Output(chat.reader()))
    if body.stream:
        return Events(_numbered(writer.events()), done=False, named=True)
    result = await joined((await choices.collect())[0])
    list(writer.push(result))
    return Json(writer.response | hidden_states(result))


@router.get("/v1/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream", "false") != "false":
        raise RequestError("a stored response can't be streamed again: leave `stream` out")
    return Response(service_of(request).responses.get(response_id).response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    service_of(request).responses.delete(response_id)
    return Json({"id": response_id, "object": "response.deleted", "deleted": True})


def _conversation(service: Service, body: ResponsesRequest) -> list[Message]:
    """Without the instructions, which don't carry over."""
    earlier: list[Message] = []
    if body.previous_response_id is not None:
        earlier = msgspec.json.decode(service.responses.get(body.previous_response_id).messages)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not (earlier or items or body.instructions):
        raise RequestError("input is empty: give a text, or a list of items")
    return earlier + messages_from(items)


class _Writer:
    def __init__(
        self,
        service: Service,
        reply_id: str,
        body: ResponsesRequest,
        messages: list[Message],
        choices: Choices,
        output: Output,
    ) -> None:
        self._store = service.responses
        self._messages = messages
        self._choices = choices
        self._output = output
        self.response: dict[str, Any] = {
            "id": reply_id,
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
                message = report(error)[1]["error"]["message"]
                failure = {"code": "server_error", "message": message}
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


async def _numbered(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    async with aclosing(events):
        number = 0
        async for event in events:
            yield event | {"sequence_number": number}
            number += 1

"""JSON replies and server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from omni.http.arrays import array_to_json
from omni.http.errors import describe

_encode = msgspec.json.Encoder(enc_hook=array_to_json).encode
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Json(Response):
    """Arrays in the content become array objects."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode(content)


class Events(Response):
    """The status waits for the first event, so that a refusal is a 400. A later error is the last event."""

    def __init__(self, events: AsyncGenerator[Any, None], *, done: bool = True) -> None:
        super().__init__()
        self._events = events
        self._ending = b"data: [DONE]\n\n" if done else b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(event: Any) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % _encode(event), "more_body": True})

        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            try:
                await emit(first)
                async for event in events:
                    await emit(event)
            except Exception as error:
                await emit(describe(error)[1])
        await send({"type": "http.response.body", "body": self._ending})

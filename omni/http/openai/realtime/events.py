"""What crosses the socket: a conversation's items, the client's events, and the queue of the server's."""

import asyncio
import functools
import operator
from typing import Annotated, Any, Literal

import msgspec
from starlette.websockets import WebSocket

from omni.errors import RequestError
from omni.http.core.errors import new_id, report
from omni.http.core.replies import JsonText

_ItemId = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_PART_TYPES = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}


class Part(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: str
    text: str | None = None
    transcript: str | None = None
    audio: bytes | None = None  # once in a conversation: a WAV file, kept only for a model that hears it itself
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None  # a hint, as in a chat


class _Item(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, eq=False):
    id: _ItemId = msgspec.field(default_factory=lambda: new_id("item"))
    object: Literal["realtime.item"] = "realtime.item"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"


class Message(_Item, tag="message"):
    role: Literal["system", "user", "assistant"]
    content: list[Part]

    def __post_init__(self) -> None:
        for part in self.content:
            if part.type not in (known := _PART_TYPES[self.role]):
                raise ValueError(f"a {self.role} message has a part of type {part.type!r}: use {', '.join(known)}")


class Call(_Item, tag="function_call"):
    name: str
    arguments: str
    call_id: str = msgspec.field(default_factory=lambda: new_id("call"))


class CallOutput(_Item, tag="function_call_output"):
    call_id: str
    output: str


class ItemReference(msgspec.Struct, tag="item_reference", forbid_unknown_fields=True):
    id: str


Item = Message | Call | CallOutput


def described(item: Item) -> dict[str, Any]:
    """As it is now, and without its audio."""
    if isinstance(item, Message):
        parts = [msgspec.structs.replace(part, audio=None) for part in item.content]
        item = msgspec.structs.replace(item, content=parts)
    fields: dict[str, Any] = msgspec.to_builtins(item)
    return fields


class Event(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    event_id: str | None = None


class UpdateSession(Event, tag="session.update"):
    session: dict[str, Any]


class AppendAudio(Event, tag="input_audio_buffer.append"):
    audio: bytes


class CommitAudio(Event, tag="input_audio_buffer.commit"):
    pass


class ClearAudio(Event, tag="input_audio_buffer.clear"):
    pass


class ClearOutput(Event, tag="output_audio_buffer.clear"):
    def __post_init__(self) -> None:
        raise ValueError("output_audio_buffer.clear belongs to WebRTC: send response.cancel, and stop your own player")


class CreateItem(Event, tag="conversation.item.create"):
    item: Item
    previous_item_id: str | None = None


class RetrieveItem(Event, tag="conversation.item.retrieve"):
    item_id: str


class DeleteItem(Event, tag="conversation.item.delete"):
    item_id: str


class TruncateItem(Event, tag="conversation.item.truncate"):
    item_id: str
    content_index: Literal[0]
    audio_end_ms: Annotated[int, msgspec.Meta(ge=0)]


class CreateResponse(Event, tag="response.create"):
    response: dict[str, Any] | None = None


class CancelResponse(Event, tag="response.cancel"):
    response_id: str | None = None


class ResponseContext(msgspec.Struct):
    """What `response.create` has beside settings."""

    conversation: Literal["auto", "none"] | None = None
    input: list[Item | ItemReference] | None = None


ClientEvent = functools.reduce(operator.or_, Event.__subclasses__())  # the union of them all


def read_as(kind: Any, fields: dict[str, Any]) -> Any:
    try:
        return msgspec.convert(fields, kind)
    except (ValueError, OverflowError) as error:
        raise RequestError(f"bad event: {str(error)[:500]}") from None


class Sender:
    """Queueing an event never waits, so no change of state is ever half reported."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._queue: asyncio.Queue[JsonText] = asyncio.Queue()

    def emit(self, kind: str, **fields: Any) -> None:
        text = JsonText()
        text.encode({"type": kind, "event_id": new_id("event"), **fields})
        self._queue.put_nowait(text)

    def emit_error(self, error: Exception, event_id: str | None = None) -> None:
        self.emit("error", error=report(error).error | {"event_id": event_id})

    async def drained(self, backlog: int = 0) -> None:
        """Whoever makes events without end waits here, so that a slow client holds its own requests back."""
        if self._queue.qsize() > backlog:
            await self._queue.join()

    async def run(self) -> None:
        while True:
            text = await self._queue.get()
            pieces = [piece async for piece in text.paced()]
            await self._socket.send_text(b"".join(pieces).decode())
            self._queue.task_done()

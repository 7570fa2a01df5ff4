"""JSON replies and server-sent events, built and sent in pieces: one large encoding would stop every other stream."""

import base64
import math
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omni.client.chunks import Chunk
from omni.http.core.errors import report
from omni.http.core.pacing import pause

_PIECE_BYTES = 3 << 16  # a multiple of 3, so that base64 pads only an array's last piece
_GAP = b"\0"  # JSON writes this byte only as an escape
_EVENT_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class JsonText:
    """Stands for its value in other content. An array becomes an array object, whose data is encoded as it is sent."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[bytearray | np.ndarray | JsonText] = []

    def write(self, text: bytes) -> None:
        self.size += len(text)
        if self._parts and isinstance(last := self._parts[-1], bytearray) and len(last) < _PIECE_BYTES:
            last += text
        else:
            self._parts.append(bytearray(text))

    def encode(self, content: Any) -> None:
        fillings: list[np.ndarray | JsonText] = []

        def leave_gap(value: np.ndarray | JsonText) -> Any:
            fillings.append(value)
            if isinstance(value, JsonText):
                return msgspec.Raw(_GAP)
            return {"dtype": value.dtype.name, "shape": value.shape, "data": msgspec.Raw(b'"%b"' % _GAP)}

        first, *rest = msgspec.json.encode(content, enc_hook=leave_gap).split(_GAP)
        self.write(first)
        for filling, text in zip(fillings, rest, strict=True):
            self.size += filling.size if isinstance(filling, JsonText) else 4 * math.ceil(filling.nbytes / 3)
            self._parts.append(filling)
            self.write(text)

    def pieces(self) -> Iterator[bytes]:
        """Small parts are joined, so that a short text is one piece."""
        piece = bytearray()
        for part in self._flattened():
            if len(piece) >= _PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
            piece += part
        yield bytes(piece)

    async def paced(self) -> AsyncGenerator[bytes, None]:
        for piece in self.pieces():
            yield piece
            await pause()

    def _flattened(self) -> Iterator[bytes | bytearray]:
        for part in self._parts:
            if isinstance(part, JsonText):
                yield from part._flattened()
            elif isinstance(part, np.ndarray):
                data = part.ravel().view(np.uint8)
                for start in range(0, len(data), _PIECE_BYTES):
                    yield base64.b64encode(data[start : start + _PIECE_BYTES].data)
            else:
                yield part


async def json_list(items: Iterable[Any]) -> JsonText:
    """Given a generator, it never holds more than one item as Python objects, which take ten times the room of text."""
    text = JsonText()
    text.write(b"[")
    for index, item in enumerate(items):
        if index:
            text.write(b",")
        text.encode(item)
        await pause()
    text.write(b"]")
    return text


class Streamed(Response):
    """The status waits for the first piece. A later error breaks the connection, so a part can't pass for all."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], media_type: str, headers: Mapping[str, str] = {}) -> None:
        self._pieces, self.media_type, self.status_code = pieces, media_type, 200
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            first = await anext(pieces, b"")
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


class Json(Streamed):
    """The content may hold arrays and `JsonText`."""

    def __init__(self, content: Any, status_code: int = 200, headers: Mapping[str, str] | None = None) -> None:
        text = JsonText()
        text.encode(content)
        super().__init__(text.paced(), "application/json", {**(headers or {}), "content-length": str(text.size)})
        self.status_code = status_code


def event_stream(events: AsyncGenerator[Any, None], *, done: bool = True, named: bool = False) -> Streamed:
    """An error before the first event is a refusal, and a later one the last event.

    `named` events each go under the name of its `type`.
    """

    def text_of(event: Any) -> JsonText:
        text = JsonText()
        text.write(f"event: {event.get('type', 'error')}\ndata: ".encode() if named else b"data: ")
        text.encode(event)
        text.write(b"\n\n")
        return text

    async def pieces() -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            event = await anext(events)
            try:
                while event is not None:
                    for piece in text_of(event).pieces():
                        yield piece
                        await pause()
                    event = await anext(events, None)
            except Exception as error:
                yield b"".join(text_of({"error": report(error).error}).pieces())
        if done:
            yield b"data: [DONE]\n\n"

    return Streamed(pieces(), "text/event-stream", _EVENT_HEADERS)


def hidden_states(chunk: Chunk) -> dict[str, Any]:
    """The field that `capture` adds to a reply, if it was asked for."""
    if not chunk.hidden:
        return {}
    states: dict[str, Any] = {"positions": chunk.positions.tolist()}
    for name, arrays in ("layers", chunk.hidden), ("gradients", chunk.gradients):
        if arrays:
            states[name] = {str(layer): rows for layer, rows in arrays.items()}
    return {"hidden_states": states}

"""A request whose input is sent in pieces while its output comes."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from omni.client.chunks import Chunk, content_of
from omni.client.exchange import Queued
from omni.client.stream import AsyncStream, Stream
from omni.errors import OmniError, RequestError, reraising
from omni.transport import framing
from omni.transport.messages import INPUT_WINDOW_BYTES, Input
from scheduling.delivery.chunks import ChunkBatch


class _Piece(NamedTuple):
    frames: list[bytes]
    size: int
    sent: Future[bool]


@dataclass(eq=False)
class Live(Queued):
    """Keeps each piece of input until the server has taken it, to send it again after a break."""

    def __post_init__(self) -> None:
        self._lock = threading.RLock()  # a stream's finalizer may run while it is held
        self._in_flight: deque[_Piece] = deque()
        self._unsent: deque[_Piece] = deque()
        self._bytes_in_flight = 0
        self._has_ended = False
        self._is_over = False

    def offer(self, chunk: Chunk) -> Future[bool]:
        """From any thread. The future says whether the chunk went out, once there is credit for it."""
        if not isinstance(chunk, Chunk):
            raise RequestError(f"send takes a Chunk, not a {type(chunk).__name__}")
        self.check_process()
        sent: Future[bool] = Future()
        with self._lock:
            if self._has_ended:
                raise RequestError("this request's input has already ended")
            if self._is_over:
                sent.set_result(False)
                return sent
            frames = self._encoded(chunk, self.num_inputs_taken + len(self._in_flight) + len(self._unsent))
            self._unsent.append(_Piece(frames, sum(map(len, frames)), sent))
            self._has_ended = chunk.finish_reason is not None
        if self.connection is not None:
            self.connection.send_inputs(self)
        return sent

    def end(self) -> Future[bool] | None:
        return None if self._has_ended else self.offer(Chunk(finish_reason="stop"))

    def inputs_to_send(self, *, again: bool) -> list[list[bytes]]:
        with self._lock:
            pieces = list(self._in_flight) if again else []
            while self._unsent and self._has_credit(self._unsent[0]):
                pieces.append(piece := self._unsent.popleft())
                self._in_flight.append(piece)
                self._bytes_in_flight += piece.size
                _resolve(piece, True)
        return [piece.frames for piece in pieces]

    def on_inputs_taken(self, count: int) -> None:
        with self._lock:
            while self.num_inputs_taken < count and self._in_flight:
                self._bytes_in_flight -= self._in_flight.popleft().size
                self.num_inputs_taken += 1

    def on_chunk(self, chunks: ChunkBatch, index: int) -> None:
        super().on_chunk(chunks, index)
        if self.complete:
            self._stop_sending()

    def on_error(self, error: OmniError) -> None:
        super().on_error(error)
        self._stop_sending()

    def abort(self, *, discard: bool = False) -> None:
        super().abort(discard=discard)
        self._stop_sending()

    def _encoded(self, chunk: Chunk, seq: int) -> list[bytes]:
        with reraising((TypeError, ValueError, OverflowError), RequestError, "the chunk can't be sent"):
            frames = framing.encode(Input(self.request_id, seq, content_of(replace(chunk, stage=None))))
            framing.decode(frames, Input, share=True)  # so that a bad chunk fails this call, and not the request
        return frames

    def _has_credit(self, piece: _Piece) -> bool:
        return not self._in_flight or self._bytes_in_flight + piece.size <= INPUT_WINDOW_BYTES

    def _stop_sending(self) -> None:
        with self._lock:
            self._is_over = True
            while self._unsent:
                _resolve(self._unsent.popleft(), False)


class LiveStream(Stream):
    _exchange: Live

    def send(self, chunk: Chunk) -> bool:
        """Waits while the pipeline is behind. False means that the request is over: reading the stream says why."""
        return self._exchange.offer(chunk).result()

    def end(self) -> None:
        """No more input follows."""
        if sent := self._exchange.end():
            sent.result()


class AsyncLiveStream(AsyncStream):
    _exchange: Live

    async def send(self, chunk: Chunk) -> bool:
        return await asyncio.wrap_future(self._exchange.offer(chunk))

    async def end(self) -> None:
        if sent := self._exchange.end():
            await asyncio.wrap_future(sent)


def _resolve(piece: _Piece, is_sent: bool) -> None:
    with suppress(InvalidStateError):  # its sender stopped waiting
        piece.sent.set_result(is_sent)

"""The protocol's server end for coroutines, as a pipeline and each of its stages use it."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import msgspec

from omni.client.chunks import Chunk, batch_of, chunk_with
from omni.config import ServerConfig
from omni.transport.info import Info
from omni.transport.messages import Call, Submit, Watch
from omni.transport.server import TICK_SECONDS, ProtocolServer
from omni.transport.streams import InputQueue, ServerStream, Streams
from omni.transport.telemetry import within

CLIENT = ""  # the `stage` of a chunk that the client sent: no stage can have this name


class LiveInput(AsyncIterator[Chunk]):
    """What a client sends to a live request. The last chunk ends with "stop", and has no `stage` if that is all."""

    def __init__(self, queue: InputQueue) -> None:
        self._queue = queue
        self._arrived = asyncio.Event()
        self._has_ended = False
        queue.on_arrival = self._arrived.set

    async def __anext__(self) -> Chunk:
        while not self._has_ended:
            self._arrived.clear()
            if (content := self._queue.take()) is None:
                await self._arrived.wait()
                continue
            chunk = chunk_with(content)
            chunk.stage = None if content.keys() == {"finish_reason"} else CLIENT
            if chunk.finish_reason is not None:
                chunk.finish_reason, self._has_ended = "stop", True
            return chunk
        raise StopAsyncIteration

    def close(self) -> None:
        self._has_ended = True


class ChunkWriter:
    """A stream's sending end. Once the stream has ended, for whatever reason, it takes no more."""

    def __init__(self, stream: ServerStream, streams: Streams, forget: Callable[[], object]) -> None:
        self.on_left: Callable[[], object] = lambda: None  # the reader aborted, or went away
        self.live_input = None if stream.inputs is None else LiveInput(stream.inputs)  # what comes the other way
        self.usage = stream.usage
        self._stream = stream
        self._streams = streams
        self._forget = forget

    @property
    def ended(self) -> bool:
        return self._stream.ended

    @property
    def has_sent(self) -> bool:
        return self._stream.next_seq > 0

    async def credited(self) -> None:
        """Wait until the reader has room for another chunk."""
        while not self.ended and not self._stream.has_room(1):
            acknowledged = asyncio.Event()
            self._stream.when_credited(acknowledged.set)
            await acknowledged.wait()

    def put(self, chunk: Chunk) -> None:
        """Needs no credit, so that an end always gets through."""
        if not self.ended:
            self._streams.put([self._stream], batch_of(chunk))
            asyncio.get_running_loop().call_soon(self._streams.flush)  # with whatever else is ready by then
            if self.ended:
                self._forget()

    def end(self, reason: str) -> None:
        """A chunk with no `stage`, which only marks the end."""
        self.put(Chunk(finish_reason=reason))

    def fail(self, error: BaseException) -> None:
        if not self.ended:
            self._streams.fail(self._stream, error)


class AsyncHandler(ABC):
    """Binds at once, and answers from `serve` on."""

    info: Info

    def __init__(self, config: ServerConfig, role: str, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._writers: dict[ServerStream, ChunkWriter] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.server = ProtocolServer(config, role, self._wake)
        self.streams = self.server.streams

    @abstractmethod
    def start(self, message: Submit | Watch, writer: ChunkWriter) -> None:
        """Begin to fill a new stream, or raise."""

    @abstractmethod
    async def reply_to(self, call: Call) -> Any: ...

    async def serve(self, keep_going: Callable[[], bool] = lambda: True) -> None:
        """Asks `keep_going` ten times a second."""
        self.server.handler = self
        try:
            self.server.handle_messages()
            while keep_going():
                await asyncio.sleep(TICK_SECONDS)
                self.streams.evict_stalled()
        finally:
            self.server.handler = None
            # What is unfinished learns of the shutdown from the goodbye, and must not look aborted.
            for stream in self._writers:
                stream.ended = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def note_loaded(self, info: Info) -> None:
        """Take what `info` has loaded, and tell every client, before the one that changed it gets its reply."""
        self.info = msgspec.structs.replace(self.info, adapter_ids=info.adapter_ids, programs=info.programs)
        self.server.listener.announce(self.info)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def prepare(self, message: Submit | Watch) -> None:
        return None  # there is no step to wait for

    def open(self, stream: ServerStream, message: Submit | Watch, prepared: None) -> None:
        self._writers[stream] = ChunkWriter(stream, self.streams, lambda: self._writers.pop(stream))
        with within(stream.usage):  # the tasks that it starts inherit the span
            self.start(message, self._writers[stream])

    def abort(self, stream: ServerStream) -> None:
        writer = self._writers[stream]
        writer.end("abort")
        writer.on_left()

    def drop(self, stream: ServerStream) -> None:
        self._writers.pop(stream).on_left()

    def answer(self, call: Call) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self.reply_to(call), self._loop)

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(lambda: self.server.handle_messages())

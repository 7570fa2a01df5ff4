"""Reading from a stage's process, as the pipeline and the stages after it do."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from omni.client.async_client import AsyncClient
from omni.client.base import Kind
from omni.client.chunks import Chunk
from omni.client.exchange import Awaited, Queued
from omni.client.live import AsyncLiveStream, Live
from omni.client.stream import AsyncStream
from omni.errors import OmniError, RequestError, ServerError
from omni.pipeline.serving.handler import LiveInput
from omni.pipeline.stage import ends_request
from omni.transport import framing
from omni.transport.messages import Addressed
from scheduling.delivery.chunks import ToolCall

Source = AsyncStream | LiveInput


class StageClient(AsyncClient):
    """Sends messages as they are, since their sender's client has already prepared them."""

    def follow(self, message: Addressed) -> AsyncStream:
        return AsyncStream(self._send(Queued, message))

    def feed(self, message: Addressed) -> AsyncLiveStream:
        return AsyncLiveStream(self._send(Live, message))

    async def ask(self, message: Addressed) -> Any:
        return await asyncio.wrap_future(self._send(Awaited, message).future)

    def _send(self, kind: type[Kind], message: Addressed) -> Kind:
        return self._start(kind(message.request_id, framing.encode(message)))


class StageInputs(AsyncIterator[Chunk]):
    """The `chunks` that a stage reads: its sources in arrival order, each read at most one chunk ahead."""

    def __init__(self, streams: Mapping[str, Source], on_abort: Callable[[], object]) -> None:
        self.ends: dict[str | None, str] = {}  # how each source that is over ended
        self.tool_calls: list[ToolCall] = []  # that the stage has read
        self._open = dict(streams)
        self._on_abort = on_abort
        self._reads: dict[asyncio.Task[Chunk], str] = {}

    @property
    def exhausted(self) -> bool:
        return not self._open

    async def __anext__(self) -> Chunk:
        while self._open:
            source, chunk = await self._next()
            if chunk.finish_reason is not None:
                self.ends[source] = chunk.finish_reason
                del self._open[source]
            if ends_request(chunk):  # even if the source kept the chunk that said so to itself
                chunk.stage = source
            if chunk.stage is not None:
                self.tool_calls += chunk.tool_calls
                return chunk
            if chunk.finish_reason == "abort":  # the source was cut short, which must not pass for its end
                self._on_abort()
                raise asyncio.CancelledError
        raise StopAsyncIteration

    def close(self) -> None:
        for read in self._reads:
            read.cancel()
            read.add_done_callback(lambda read: read.cancelled() or read.exception())
        for stream in self._open.values():
            stream.close()
        self._open, self._reads = {}, {}

    async def _next(self) -> tuple[str, Chunk]:
        if len(self._open) == 1 and not self._reads:
            [source] = self._open
            return source, await self._read(source)
        for source in self._open.keys() - self._reads.values():
            self._reads[asyncio.create_task(self._read(source))] = source
        done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_COMPLETED)
        oldest = next(read for read in self._reads if read in done)
        return self._reads.pop(oldest), oldest.result()

    async def _read(self, source: str) -> Chunk:
        try:
            return await anext(self._open[source])
        except OmniError as error:
            raise blamed_on(source, error) from None


def blamed_on(stage: str, error: OmniError, *, may_retry: bool = True) -> OmniError:
    """The error, saying which stage it came from."""
    message = f"stage {stage!r}: {error}"
    if isinstance(error, RequestError):
        return type(error)(message, retryable=error.retryable and may_retry, retry_after_s=error.retry_after_s)
    return ServerError(message)

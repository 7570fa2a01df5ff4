"""A request's or a watch's chunks, as they come."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Generator
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from omni.client.chunks import Chunk, LayerSplitter, layer_splitter
from omni.client.exchange import Queued, QueueEntry
from omni.errors import OmniError


class _BaseStream:
    def __init__(self, exchange: Queued, *, is_watch: bool = False) -> None:
        self._exchange = exchange
        self._is_watch = is_watch
        self._started = False
        self._over = False
        self._by_layer: LayerSplitter | None = None

    @property
    def request_id(self) -> str:
        """The id that the caller gave the request, or else a random one."""
        return self._exchange.request_id

    def abort(self) -> None:
        """Stop the request, from any thread. Reading goes on to the last chunk, whose `finish_reason` is "abort"."""
        self._exchange.abort()

    def close(self) -> None:
        """Abort the request, and discard its unread chunks."""
        if not self._over:
            self._over = True
            self._exchange.abort(discard=True)
            self._exchange.put(None)

    def __del__(self) -> None:
        self.close()

    def _take(self, item: QueueEntry) -> Chunk | None:
        """Acknowledge an item. Returns None for one that the caller need not see."""
        if item is None or self._over:
            return None
        if isinstance(item, OmniError):
            self._over = True
            raise item
        chunk, self._over = item.chunk, item.is_last
        if (capture := self._exchange.capture) is not None:
            chunk.heads = capture.heads
            if item.rows is not None:
                self._by_layer = self._by_layer or layer_splitter(capture, len(item.rows), self._exchange.widths)
                chunk.hidden, chunk.gradients = self._by_layer(item.rows)
        self._started = True
        self._exchange.note_consumed()
        # A watch's own first and last chunks only mark its start and end.
        return None if self._is_watch and not item.is_watched else chunk


class Stream(_BaseStream):
    """An iterator over the chunks of a request or a watch. Closing it or dropping it aborts the request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._exchange.check_process()
        while not self._over:
            if chunk := self._take(self._exchange.items.get()):
                return chunk
        raise StopIteration

    def __enter__(self) -> Self:
        """For a watch, returns once the server has begun it."""
        if self._is_watch and not self._started:
            self._take(self._exchange.items.get())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_BaseStream):
    """A `Stream` for asyncio, to be read with `async for`."""

    _waker: "_Waker | None" = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while not self._over:
            if self._exchange.items.empty():
                await self._wait()
            elif chunk := self._take(self._exchange.items.get()):
                return chunk
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        """For a watch, returns once the server has begun it."""
        if self._is_watch and not self._started:
            await self._wait()
            self._take(self._exchange.items.get())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        if self._waker is None or self._waker.loop is not loop:  # a forked process has a loop of its own too
            self._exchange.check_process()
            self._waker = _Waker.of(loop)
        self._waker.is_rung = False  # in case an interrupt lost the last ring: a spare one does no harm
        arrived = loop.create_future()
        self._exchange.wake = partial(self._waker.resolve, arrived)
        try:
            if self._exchange.items.empty():
                await arrived
        finally:
            self._exchange.wake = None


class _Waker:
    """Wakes a loop's coroutines from a connection's thread, with one system call however many streams wait."""

    # A waker lasts only while a stream uses it.
    _by_loop: WeakValueDictionary[int, "_Waker"] = WeakValueDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.is_rung = loop, False
        self._due: deque[asyncio.Future[None]] = deque()

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> "_Waker":
        return cls._by_loop.get(id(loop)) or cls._by_loop.setdefault(id(loop), cls(loop))

    def resolve(self, future: asyncio.Future[None]) -> None:
        """Takes no lock, so it is safe in any thread and in a finalizer."""
        self._due.append(future)
        if not self.is_rung:
            self.is_rung = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._resolve_due)

    def _resolve_due(self) -> None:
        self.is_rung = False
        while self._due:
            if not (future := self._due.popleft()).done():
                future.set_result(None)

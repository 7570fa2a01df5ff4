"""A request's or a watch's chunks, as they come."""

import asyncio
from collections.abc import Generator
from functools import partial
from typing import Any, Self

from omni.client.chunks import Chunk, by_layer
from omni.client.exchange import Item, Queued
from omni.client.waker import Waker
from omni.errors import OmniError
from scheduling.capture import Capture


class _BaseStream:
    def __init__(self, exchange: Queued, capture: Capture | None, *, is_watch: bool = False) -> None:
        self._exchange = exchange
        self._capture = capture
        self._is_watch = is_watch
        self._started = False
        self._over = False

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

    def _take(self, item: Item) -> Chunk | None:
        """Acknowledge an item. Returns None for one that the caller need not see."""
        if item is None or self._over:
            return None
        if isinstance(item, OmniError):
            self._over = True
            raise item
        chunk, rows, is_watched, self._over = item
        if rows is not None and self._capture is not None:
            chunk.hidden = by_layer(rows, self._capture, self._exchange.widths)
        self._started = True
        self._exchange.note_consumed()
        # A watch's own first and last chunks only mark its start and end.
        return None if self._is_watch and not is_watched else chunk


class Stream(_BaseStream):
    """An iterator over the chunks of a request or a watch. Closing it or dropping it aborts the request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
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
        arrived = loop.create_future()
        self._exchange.wake = partial(Waker.of(loop).resolve, arrived)
        try:
            if self._exchange.items.empty():
                await arrived
        finally:
            self._exchange.wake = None

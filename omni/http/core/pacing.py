"""Long work shares the event loop with every other stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Generic, TypeVar

Item = TypeVar("Item")

_SLICE_SECONDS = 0.002
_slice_end = 0.0


async def pause() -> None:
    """Call it between the pieces of a long job. It lets other tasks run once a slice of time is up."""
    global _slice_end
    if time.monotonic() > _slice_end:
        await asyncio.sleep(0)
        _slice_end = time.monotonic() + _SLICE_SECONDS


class Merged(Generic[Item]):
    """Its sources' items, as they come. Only `room` of them wait, so a slow reader holds the sources back."""

    def __init__(self, room: int) -> None:
        self._arrivals: asyncio.Queue[Item | Exception | None] = asyncio.Queue(room)
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, source: AsyncGenerator[Item, None]) -> None:
        self._tasks.append(asyncio.create_task(self._forward(source)))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def __aiter__(self) -> AsyncIterator[Item]:
        for _ in self._tasks:
            while (arrival := await self._arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival

    async def _forward(self, source: AsyncGenerator[Item, None]) -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    await self._arrivals.put(item)
                    await pause()
        except Exception as error:
            await self._arrivals.put(error)
        else:
            await self._arrivals.put(None)

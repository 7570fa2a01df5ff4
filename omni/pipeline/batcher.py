"""Batching across requests, for stages."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from omni.transport.caller import current_caller
from scheduling.fair_queue import FairQueue

Item = TypeVar("Item")
Value = TypeVar("Value")


class Batcher(Generic[Item, Value]):
    """Calls `work` on a thread of its own with whatever items are ready, and never waits for more.

    `work` returns a value for each item, or an exception to fail that item alone. If it raises, the batch fails.
    When more are ready than fit a batch, the callers' keys take turns by weight.
    """

    def __init__(self, work: Callable[[list[Item]], Sequence[Value | Exception]], max_size: int = 32) -> None:
        if max_size < 1:
            raise ValueError(f"the batch size is {max_size}: it must be at least 1")
        self._work = work
        self._max_size = max_size
        self._thread = ThreadPoolExecutor(1, "omni-batch")
        self._waiting: FairQueue[tuple[Item, asyncio.Future[Value]]] = FairQueue()
        self._task: asyncio.Task[None] | None = None

    async def submit(self, item: Item) -> Value:
        """Cancelling it withdraws the item, unless its batch has begun."""
        future: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
        caller = current_caller.get()
        self._waiting.put((item, future), caller.tenant, caller.priority)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while batch := self._take():
            items = [item for item, _ in batch]
            values = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, items)
            for (_, future), value in zip(batch, values, strict=True):
                if future.done():
                    continue
                if isinstance(value, Exception):
                    future.set_exception(value)
                else:
                    future.set_result(value)
            await asyncio.sleep(0)  # so that those just answered can be in the next batch too

    def _take(self) -> list[tuple[Item, asyncio.Future[Value]]]:
        batch: list[tuple[Item, asyncio.Future[Value]]] = []
        while self._waiting and len(batch) < self._max_size:
            item, future = self._waiting.pop()
            if not future.done():
                batch.append((item, future))
        return batch

    def _run(self, items: list[Item]) -> Sequence[Value | Exception]:
        try:
            values = self._work(items)
            if len(values) != len(items):
                raise ValueError(f"a batch of {len(items)} items gave {len(values)} values")
        except Exception as error:
            return [error] * len(items)
        return values

"""The ZMQ requests behind one HTTP request: `n` for each prompt."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from typing import Any

from omni.client.base import Prompt
from omni.client.chunks import Chunk
from omni.client.stream import AsyncStream
from omni.errors import RequestError
from omni.http.service import Service

MAX_CHOICES = 2048
_MAX_HELD_BYTES = 1 << 30


class Choices:
    """Nothing is submitted until it is read, and whatever is unfinished when the reader leaves is aborted."""

    def __init__(
        self, service: Service, reply_id: str, prompts: Sequence[Prompt], options: Mapping[str, Any], n: int = 1
    ) -> None:
        self.count = len(prompts) * n
        if self.count > MAX_CHOICES:
            raise RequestError(f"{len(prompts)} prompts with n {n} make {self.count} choices: at most {MAX_CHOICES}")
        self.num_prompt_tokens = self.num_generated_tokens = 0
        self._service = service
        self._reply_id = reply_id
        self._prompts = prompts
        self._options = dict(options)
        self._n = n

    def prompt_of(self, index: int) -> Prompt:
        return self._prompts[index // self._n]

    def add_options(self, **options: Any) -> None:
        self._options |= options

    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_generated_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_generated_tokens,
        }

    async def chunks(self) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Each choice's index and its next chunk. The first waits for every choice to start, or be refused."""
        metrics, start = self._service.metrics, time.perf_counter()
        unstarted = set(range(self.count))
        with ExitStack() as cleanup:
            streams = []
            for index in range(self.count):
                streams.append(self._open(index))
                cleanup.callback(streams[-1].close)
            async with aclosing(_merge(streams)) as merged, aclosing(_once_started(merged, self.count)) as arrivals:
                async for index, chunk in arrivals:
                    if chunk.prompt_token_ids and index % self._n == 0:
                        self.num_prompt_tokens += len(chunk.prompt_token_ids)
                    self.num_generated_tokens += len(chunk.token_ids)
                    if index in unstarted and chunk.token_ids:
                        unstarted.remove(index)
                        metrics.time_to_first_token.observe(time.perf_counter() - start)
                    yield index, chunk
        metrics.request_duration.observe(time.perf_counter() - start)

    async def collect(self) -> list[list[Chunk]]:
        """Every chunk of each choice."""
        collected: list[list[Chunk]] = [[] for _ in range(self.count)]
        held = 0
        async with aclosing(self.chunks()) as chunks:
            async for index, chunk in chunks:
                collected[index].append(chunk)
                held += _num_bytes(chunk)
                if held > _MAX_HELD_BYTES:
                    limit = f"{_MAX_HELD_BYTES >> 20} MB"
                    raise RequestError(f"the captured states pass {limit}, the most in one reply: set stream to true")
        return collected

    def _open(self, index: int) -> AsyncStream:
        options = dict(self._options)
        if options.get("seed") is not None:
            options["seed"] += index % self._n
        request_id = self._reply_id if self.count == 1 else f"{self._reply_id}-{index}"
        return self._service.client.stream(self.prompt_of(index), request_id=request_id, **options)


async def _once_started(
    arrivals: AsyncIterator[tuple[int, Chunk]], count: int
) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Reads on while it waits: the server may have no room for one choice until another has been read."""
    unstarted, held_bytes = set(range(count)), 0
    held: deque[tuple[int, Chunk]] = deque()
    async for index, chunk in arrivals:
        held.append((index, chunk))
        unstarted.discard(index)
        held_bytes += _num_bytes(chunk)
        if not unstarted or held_bytes > _MAX_HELD_BYTES:
            break
    while held:
        yield held.popleft()
    async for arrival in arrivals:
        yield arrival


def _num_bytes(chunk: Chunk) -> int:
    return sum(array.nbytes for array in (*chunk.hidden.values(), *chunk.data.values()))


async def _merge(streams: Sequence[AsyncStream]) -> AsyncGenerator[tuple[int, Chunk], None]:
    if len(streams) == 1:
        async for chunk in streams[0]:
            yield 0, chunk
        return
    # Bounded, so that a slow HTTP reader parks its requests and doesn't fill this process.
    arrivals: asyncio.Queue[tuple[int, Chunk] | Exception | None] = asyncio.Queue(len(streams))

    async def forward(index: int) -> None:
        try:
            async for chunk in streams[index]:
                await arrivals.put((index, chunk))
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    tasks = [asyncio.create_task(forward(index)) for index in range(len(streams))]
    try:
        for _ in tasks:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()

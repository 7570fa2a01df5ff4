"""The client for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from omni.client.base import BaseClient, Prompt, total_stats
from omni.client.chunks import Result
from omni.client.derived import (
    AttentionQuery,
    classifying_options,
    embedding_options,
    embeddings_from,
    positions_of,
    scores_from,
    with_pairs,
)
from omni.client.exchange import Awaited, Queued
from omni.client.live import AsyncLiveStream, Live
from omni.client.mapping import Item, MapWindow
from omni.client.stream import AsyncStream
from omni.client.weights import NewWeights
from omni.errors import OmniError
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.program.program import Program
from omni.transport.info import Info
from omni.transport.messages import PauseMode, Stats
from scheduling.capture import FINAL, Capture, Layer


class AsyncClient(BaseClient):
    """The client for asyncio. Its methods are those of `Client`, which describes each of them.

    Read `stream`, `open`, `map` and `watch` with `async for`, and await the others except `accept_weights`. The client
    connects in the background. To wait until it has connected, use `async with` or await `info`.
    """

    def stream(self, prompt: Prompt = None, **options: Any) -> AsyncStream:
        return AsyncStream(self._request(Queued, prompt, options))

    def open(self, prompt: Prompt = None, **options: Any) -> AsyncLiveStream:
        return AsyncLiveStream(self._request(Live, prompt, options, is_live=True))

    async def generate(self, prompt: Prompt = None, **options: Any) -> Result:
        """Run one request to its end, and return its `Result`. Cancelling the call aborts the request."""
        pending = self._request(Awaited, prompt, options)
        try:
            await asyncio.wrap_future(pending.future)
        finally:
            pending.abandon()
        return pending.result()

    async def map(
        self, prompts: Iterable[Item] | AsyncIterable[Item], return_exceptions: bool = False, **options: Any
    ) -> AsyncIterator[Any]:
        window = MapWindow(self._request, options, await self.info(), len(self._replicas.connections))

        async def oldest() -> Result | OmniError:
            with contextlib.suppress(OmniError):  # `pop` raises it or returns it
                await asyncio.wrap_future(window.oldest.future)
            return window.pop(return_exceptions)

        try:
            async for item in _each(prompts):
                window.push(item)
                while window.must_yield:
                    yield await oldest()
            while window:
                yield await oldest()
        finally:
            window.abandon()

    def watch(
        self, capture: Capture | None, *, lossless: bool, topic: str | None = None, program: Program | str | None = None
    ) -> AsyncStream:
        """As `Client.watch`. Await the stream, or use it in `async with`, to wait until the watch has begun."""
        return AsyncStream(self._open_watch(capture, lossless, topic, program), is_watch=True)

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        return await asyncio.wrap_future(self._tokenize(prompt, options))

    async def detokenize(self, ids: Sequence[int] | np.ndarray, skip_special_tokens: bool = False) -> str:
        return await asyncio.wrap_future(self._detokenize(ids, skip_special_tokens))

    async def token_bytes(self, ids: Sequence[int] | np.ndarray) -> list[bytes]:
        return await asyncio.wrap_future(self._token_bytes(ids))

    async def embed(self, prompts: Iterable[Item], layer: Layer = FINAL, **options: Any) -> np.ndarray:
        info = await self.info()
        results = self.map(prompts, **embedding_options(info, layer, options))
        return embeddings_from(info, [result async for result in results])

    async def classify(
        self, prompts: Iterable[Item | tuple[str, str]], activation: bool = True, **options: Any
    ) -> np.ndarray:
        info = await self.info()
        results = self.map(with_pairs(prompts), **classifying_options(info, options))
        return scores_from(info, [result async for result in results], activation)

    async def attention(self, prompt: Prompt, blocks: Sequence[int] | int, **options: Any) -> dict[int, np.ndarray]:
        query = AttentionQuery(await self.info(), blocks)
        return await asyncio.to_thread(query.weights, await self.generate(prompt, **query.options(options)))

    async def locate(self, prompt: Prompt, text: str, **options: Any) -> list[int]:
        return positions_of(text, prompt, await self.token_bytes(await self.tokenize(prompt, **options)))

    async def load(self, name: str, thing: Features | Lora | Program) -> None:
        await asyncio.to_thread(self._load, name, thing)

    async def unload(self, name: str) -> None:
        await _all(self._tell_all("unload", name=name))

    async def adapters(self) -> list[str]:
        names: list[str] = await asyncio.wrap_future(self._call("listadapters"))
        return names

    async def weights(self, name: str) -> np.ndarray:
        return await asyncio.wrap_future(self._weights(name))

    async def update_weights(self, arrays_or_folder: NewWeights) -> int:
        return await asyncio.to_thread(self._update_weights, arrays_or_folder)

    async def pause(self, mode: PauseMode = "keep") -> None:
        await _all(self._tell_all("pause", mode=mode))

    async def resume(self) -> None:
        await _all(self._tell_all("resume"))

    async def reset_prefix_cache(self) -> None:
        await _all(self._tell_all("resetprefixcache"))

    async def info(self) -> Info:
        await asyncio.wrap_future(self._replicas.connected)
        return self._replicas.info

    async def stats(self) -> Stats:
        return total_stats(await _all(self._ask_stats()))

    async def close(self) -> None:
        await asyncio.to_thread(self._close_connections)

    async def __aenter__(self) -> Self:
        try:
            await self.info()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _all(replies: Iterable[Future[Any]]) -> list[Any]:
    return await asyncio.gather(*map(asyncio.wrap_future, replies))


async def _each(prompts: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Item]:
    if isinstance(prompts, AsyncIterable):
        async for item in prompts:
            yield item
    else:
        for item in [prompts] if isinstance(prompts, str) else prompts:
            yield item

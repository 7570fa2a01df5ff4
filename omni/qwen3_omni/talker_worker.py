"""Runs the talker's engine on a thread of its own, for coroutines that each follow one utterance."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import numpy as np

from omni.errors import ServerError
from omni.qwen3_omni.talker_engine import Progress, TalkerEngine, Utterance

Command = Callable[[], None]


class Speech:
    """The event loop's end of an utterance."""

    def __init__(self, utterance: Utterance, send: Callable[[Command], None]) -> None:
        self.finish_reason: str | None = None  # set by the `next_frames` that gives the last frames
        self.news: asyncio.Queue[Progress] = asyncio.Queue()
        self._script = utterance.script
        self._send = send

    def hear(self, embeddings: np.ndarray, middle: np.ndarray) -> None:
        self._send(partial(self._script.hear, embeddings, middle))

    def end_text(self) -> None:
        self._send(self._script.end)

    async def next_frames(self) -> list[np.ndarray]:
        """All that were made since the last call. Only the last call may give none."""
        news = [await self.news.get()]
        while not self.news.empty():
            news.append(self.news.get_nowait())
        self.finish_reason = news[-1].finish_reason
        if self.finish_reason == "error":
            raise ServerError(f"the step failed with {news[-1].error}")
        return [each.frame for each in news if each.frame is not None]


class TalkerWorker:
    def __init__(self, engine: TalkerEngine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Command | None] = SimpleQueue()  # carried out between steps
        self._speeches: dict[Utterance, Speech] = {}
        self._thread = threading.Thread(target=self._run, name="omni-talker", daemon=True)
        self._thread.start()

    @contextmanager
    def speaking(self, utterance: Utterance) -> Iterator[Speech]:
        """Leaving the block frees all that the utterance holds."""
        self._speeches[utterance] = Speech(utterance, self._commands.put)
        self._commands.put(partial(self._engine.add, utterance))
        try:
            yield self._speeches[utterance]
        finally:
            del self._speeches[utterance]
            self._commands.put(partial(self._engine.remove, utterance))

    async def close(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        is_idle = True
        while True:
            while is_idle or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
                is_idle = False
            progress = self._engine.step()
            is_idle = progress is None
            if progress:
                self._loop.call_soon_threadsafe(self._deliver, progress)

    def _deliver(self, progress: Sequence[Progress]) -> None:
        for each in progress:
            if speech := self._speeches.get(each.utterance):
                speech.news.put_nowait(each)

"""Transcribes a turn while it is spoken, with any transcriber of whole recordings."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NamedTuple

import numpy as np

from omni.media.voice_activity import FRAME_MS, Turn

Transcriber = Callable[[np.ndarray], Coroutine[Any, Any, str]]

_PAUSE_MS = 64
_MAX_UNHEARD_MS = 500
_MIN_SEGMENT_MS = 3000  # a shorter one has too little context to be heard well


class _Segment(NamedTuple):
    speech_end: int
    end: int
    text: asyncio.Task[str]


class LiveTranscript:
    """Every pause may be the turn's end, so what is new by then is transcribed at once.

    If speech resumes, a long segment is kept, and a short one is heard again with what follows it.
    """

    def __init__(self, turn: Turn, transcribe: Transcriber) -> None:
        self._turn = turn
        self._transcribe = transcribe
        self._kept: list[asyncio.Task[str]] = []
        self._unread: asyncio.Queue[asyncio.Task[str] | None] = asyncio.Queue()  # those for `pieces`, then None
        self._start = 0  # the first frame that no kept segment covers
        self._tentative: _Segment | None = None

    @property
    def tentative(self) -> asyncio.Task[str] | None:
        """During a pause, the text of the last segment."""
        return self._tentative and self._tentative.text

    def update(self) -> None:
        """Call it after the turn gains frames."""
        turn = self._turn
        if self._tentative and turn.speech_end > self._tentative.speech_end:
            if (self._tentative.end - self._start) * FRAME_MS >= _MIN_SEGMENT_MS:
                self._keep(self._tentative)
            else:
                _abandon(self._tentative.text)
            self._tentative = None
        if not self._tentative and turn.speech_end > self._start and turn.silence_ms >= _PAUSE_MS:
            self._tentative = self._hear()

    def finish(self) -> None:
        """The turn has ended."""
        self.update()
        if self._tentative or self._turn.speech_end > self._start or not self._kept:
            self._keep(self._tentative or self._hear())
        # What the caller chose to send may hold speech too faint for the detector.
        if self._turn.rules is None and (len(self._turn.frames) - self._start) * FRAME_MS > _MAX_UNHEARD_MS:
            self._keep(self._hear())
        self._tentative = None
        self.drop_rest()

    def drop_rest(self) -> None:
        """`pieces` ends with the segments that are kept by now."""
        if self._tentative:
            _abandon(self._tentative.text)
        self._tentative = None
        self._unread.put_nowait(None)

    def close(self) -> None:
        self.drop_rest()
        for text in self._kept:
            _abandon(text)

    async def pieces(self) -> AsyncIterator[str]:
        """The final text, as it becomes known. It can be read once."""
        gap = ""
        while segment := await self._unread.get():
            if text := (await segment).strip():
                yield gap + text
                gap = " "

    async def so_far(self) -> str:
        """What the whole text will be if the present pause ends the turn."""
        texts = [await asyncio.shield(text) for text in filter(None, (*self._kept, self.tentative))]
        return " ".join(filter(None, map(str.strip, texts)))

    def _hear(self) -> _Segment:
        text = asyncio.create_task(self._transcribe(self._turn.samples(self._start)))
        return _Segment(self._turn.speech_end, len(self._turn.frames), text)

    def _keep(self, segment: _Segment) -> None:
        self._kept.append(segment.text)
        self._unread.put_nowait(segment.text)
        self._start = segment.end


def _abandon(text: asyncio.Task[str]) -> None:
    if not text.cancel() and not text.cancelled():
        text.exception()  # or asyncio logs that no one saw it

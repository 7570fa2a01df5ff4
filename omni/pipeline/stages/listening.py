"""A live request's audio as frames of sound, and the stage that finds a turn in them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
import numpy as np

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.media.voice_activity import SPEECH_RATE, Frame, Turn, TurnRules, VoiceActivity
from omni.pipeline.stage import Request, Stage, ends_request

_RATES = range(4000, 384_001)
_MAX_TURN_SECONDS = 600


class LiveAudio:
    def __init__(self, chunks: AsyncIterator[Chunk]) -> None:
        self.ending: Chunk | None = None  # a source's chunk that ended the request
        self._chunks = chunks

    async def __aiter__(self) -> AsyncIterator[list[Frame]]:
        """At most a second at a time, so that a long chunk doesn't hold the event loop."""
        from omni.media.audio_streams import Resampler  # the `omni` command must start without FFmpeg

        resampler, activity = Resampler(SPEECH_RATE), VoiceActivity()
        async for chunk in self._chunks:
            if ends_request(chunk):
                self.ending = chunk
                return
            samples, rate = _sound(chunk)
            for start in range(0, len(samples), rate):
                yield activity.frames(resampler.push(samples[start : start + rate], rate))
                await asyncio.sleep(0)
        yield [activity.rest()]


def _sound(chunk: Chunk) -> tuple[np.ndarray, int]:
    if (samples := chunk.data.get("audio")) is None:
        if chunk.text or chunk.data or chunk.prompt is not None:
            raise RequestError('this stage listens, so each chunk needs data["audio"]: choose others with `stages`')
        return np.empty(0, np.float32), SPEECH_RATE
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise RequestError(f'data["audio"] is {samples.dtype} {list(samples.shape)}: send mono floats, from -1 to 1')
    if not np.isfinite(samples).all():
        raise RequestError('data["audio"] holds NaN or infinity')
    if chunk.sample_rate is None or chunk.sample_rate not in _RATES:
        raise RequestError(f"sample_rate is {chunk.sample_rate}: it must be from {_RATES[0]} to {_RATES[-1]}")
    return samples, chunk.sample_rate


class DetectTurn(Stage):
    """Passes on one turn of a live request's audio: from just before speech begins, until the speaker has stopped."""

    def __init__(self, **rules: Any) -> None:
        self._rules = rules
        VoiceActivity()  # loads the model

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        msgspec.convert(options, TurnRules)

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.is_live

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        request.read_stage_options(TurnRules)
        turn, audio = Turn(msgspec.convert(self._rules | request.stage_options, TurnRules)), LiveAudio(chunks)
        num_passed = 0
        async for frames in audio:
            for frame in frames:
                turn.add(frame)
                if turn.is_over:
                    break
            if turn.seconds > _MAX_TURN_SECONDS:
                raise RequestError(f"the turn is longer than {_MAX_TURN_SECONDS} s")
            if turn.has_begun and frames:
                yield Chunk(sample_rate=SPEECH_RATE).with_data(audio=turn.samples(num_passed))
                num_passed = len(turn.frames)
            if turn.is_over:
                break
        yield audio.ending or Chunk(finish_reason="stop" if turn.has_begun else "no_speech")

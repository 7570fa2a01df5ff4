"""The stage that reads text aloud with Piper."""

import asyncio
import importlib.util
import reprlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec

from omni.client.chunks import Chunk
from omni.errors import RequestError, needs_extra
from omni.pipeline.config import hint
from omni.pipeline.stage import Request, Stage
from omni.pipeline.stages.aloud import read_aloud
from omni.runtime.fair_pool import FairPool
from omni.transport.caller import current_caller


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    speed: Annotated[float, msgspec.Meta(ge=0.25, le=4)] = 1.0


class Speak(Stage):
    """Speaks its sources' text clause by clause, as it comes. With no source, it speaks live input, or the prompt."""

    role = "speak"

    def __init__(self, voice: str | list[str] = "en_US-ljspeech-medium", device: str = "cpu", threads: int = 0) -> None:
        """A request's `speaker` chooses among several voices, or among one voice's speakers."""
        from omni.pipeline.stages.piper_voice import Voice

        voices = [Voice(name, device, threads) for name in ([voice] if isinstance(voice, str) else voice)]
        for each in voices:
            each.say("Ready.")  # the first call is slow
        self._default = voices[0].name
        self._speakers: dict[str, tuple[Voice, int | None]] = {each.name: (each, None) for each in voices}
        self._speakers |= {name: (each, number) for each in voices for name, number in each.speaker_ids.items()}
        # Piper's graph doesn't say where a padded clause ends, so clauses aren't batched.
        self._thread = FairPool(1, "omni-speak")

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        super().check(options)
        if importlib.util.find_spec("piper") is None:
            raise ValueError(needs_extra("Speak, whose piper-tts is under the GPL,", "speech"))

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.wants_audio

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        speed, speaker = request.read_stage_options(_Asked).speed, request.options.speaker or self._default
        if speaker not in self._speakers:
            raise RequestError(f"speaker {reprlib.repr(speaker)} is unknown: {hint(speaker, self._speakers)}")
        if request.options.ref_audio is not None or request.options.ref_text is not None:
            raise RequestError("Piper clones no voice, so ref_audio and ref_text need a Synthesize stage")
        voice, speaker_id = self._speakers[speaker]

        async def say(text: str) -> AsyncGenerator[Chunk, None]:
            work, caller = partial(voice.say, text, speaker_id, speed), current_caller.get()
            audio = await asyncio.wrap_future(self._thread.submit(work, caller.tenant, caller.priority, len(text)))
            yield Chunk(sample_rate=voice.sample_rate, finish_reason="stop").with_data(audio=audio)

        async for chunk in read_aloud(request, chunks, say):
            yield chunk

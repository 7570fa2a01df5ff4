"""Hears a recording of any length a window at a time. Each window is an ordinary request."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from omni.client.async_client import AsyncClient
from omni.client.chunks import Chunk, Result, check_not_filtered
from omni.errors import RequestError, reraising
from omni.media.pcm import wav_from_floats
from omni.media.voice_activity import has_speech
from omni.options.transcription import Language, Transcribing, TranscriptionInfo
from omni.pipeline.transcription.window import Window
from omni.program.sites import ALIGNMENT
from scheduling.capture import Capture

_SILENCE_OVERLAP_S = 1  # a word may be just beginning as a silent window ends


class Asked(Transcribing, kw_only=True):
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    word_timestamps: bool = False
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        self.timestamps |= self.word_timestamps


class Transcriber:
    def __init__(self, client: AsyncClient, whisper: TranscriptionInfo, *, skips_silence: bool = True) -> None:
        self.sample_rate = whisper.sample_rate
        self._client, self._whisper, self._skips_silence = client, whisper, skips_silence

    async def hear(self, samples: np.ndarray, asked: Asked, metadata: dict[str, str]) -> AsyncGenerator[Chunk, None]:
        """A chunk for each window. With `timestamps`, one for each segment, and a last that sums the recording up."""
        whisper, seek, has_begun = self._whisper, 0, False
        with reraising(ValueError, RequestError):
            language = None if asked.language is None else whisper.language_named(asked.language)
        # A long recording needs timestamps, to tell where its next window starts.
        is_timed = asked.timestamps or len(samples) > whisper.window_samples
        while len(sound := samples[seek : seek + whisper.window_samples]) >= whisper.position_samples:
            if self._skips_silence and not await asyncio.to_thread(has_speech, sound):
                seek += whisper.window_samples - _SILENCE_OVERLAP_S * whisper.sample_rate
                yield Chunk()
                continue
            window = await self._window(sound, asked, language, is_timed)
            for chunk in self._timed(window, seek, asked) if asked.timestamps else [Chunk(text=window.text)]:
                chunk.text = chunk.text if has_begun else chunk.text.lstrip()
                has_begun |= bool(chunk.text)
                yield chunk
            seek, language = seek + window.num_samples, window.language
        if asked.timestamps:
            language = language if whisper.is_multilingual else whisper.languages[0]
            summary = Chunk(metadata=metadata | {"language": language.names[0] if language else ""})
            yield summary.with_data(duration=len(samples) / whisper.sample_rate)

    async def _window(self, sound: np.ndarray, asked: Asked, language: Language | None, is_timed: bool) -> Window:
        whisper = self._whisper
        chat = [{"role": "user", "content": [{"type": "audio", "audio": wav_from_floats(sound, whisper.sample_rate)}]}]
        if language is None and asked.prompt and whisper.is_multilingual:  # or the prompt's own language would count
            language = whisper.language_in((await self._generate(chat, asked, max_tokens=1)).token_ids)
        code = None if language is None else language.code
        reading = Transcribing(language=code, task=asked.task, prompt=asked.prompt, timestamps=is_timed)
        options: dict[str, Any] = {"media_options": msgspec.to_builtins(reading), "temperature": asked.temperature}
        if asked.timestamps:
            options |= {"logprobs": 0, "prompt_logprobs": 0, "logprob_token_ids": [whisper.no_speech]}
        if asked.word_timestamps:
            options["capture"] = Capture([ALIGNMENT], "generated", include_last=True)
        reply = await self._generate(chat, asked, **options)
        text_ids = sorted({each for each in reply.token_ids if each < whisper.end_of_text})
        spellings = dict(zip(text_ids, await self._client.token_bytes(text_ids), strict=True))
        return await asyncio.to_thread(Window, whisper, reply, spellings, len(sound))

    async def _generate(self, chat: list[Any], asked: Asked, **options: Any) -> Result:
        check_not_filtered([reply := await self._client.generate(chat, cache_salt=asked.cache_salt, **options)])
        return reply

    def _timed(self, window: Window, seek: int, asked: Asked) -> Iterator[Chunk]:
        def seconds(*samples: int) -> list[float]:
            return [(seek + each) / self._whisper.sample_rate for each in samples]

        # OpenAI's `seek` counts frames of the spectrum, of which a position has two.
        facts = {"seek": 2 * seek // self._whisper.position_samples, "temperature": asked.temperature}
        for segment in window.segments:
            for word in segment.words:
                start, end = seconds(word.start, word.end)
                yield Chunk(text=word.text).with_data(word_start=start, word_end=end)
            start, end = seconds(segment.start, segment.end)
            chunk = Chunk(text="" if segment.words else segment.text)
            yield chunk.with_data(tokens=segment.token_ids, start=start, end=end, **facts, **window.scores())

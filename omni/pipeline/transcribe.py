"""The stage that turns speech into text."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from omni.client.chunks import Chunk
from omni.config import ServerConfig
from omni.errors import RequestError
from omni.media.parts import kind_of, media_parts
from omni.pipeline.batcher import Batcher
from omni.pipeline.stage import Ending, Request, Stage, await_prompt

_LIMITS = ("allowed_media_hosts", "max_media_items", "max_media_s")


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    language: str | None = None


class Transcribe(Stage):
    """Yields the transcript of a chat's audio parts, then the chat with each one's words in its place."""

    role = "transcribe"

    def __init__(
        self,
        model: str = "openai/whisper-tiny",
        device: str = "auto",
        dtype: str = "auto",
        language: str | None = None,
        max_batch_size: int = 16,
        **limits: Any,
    ) -> None:
        from omni.pipeline.whisper import Whisper

        self._limits = ServerConfig.from_options(limits)
        self._whisper = Whisper(model, device, dtype)
        self._language = self._whisper.language_token(language)
        self._batcher = Batcher(self._whisper.hear, max_batch_size)

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        known = ("model", "device", "dtype", "language", "max_batch_size", *_LIMITS)
        for name in options.keys() - known:
            raise ValueError(f"unknown option {name!r}: choose from {', '.join(known)}")
        ServerConfig.from_options({name: options[name] for name in options.keys() & {"device", "dtype", *_LIMITS}})

    @classmethod
    def wants(cls, request: Request) -> bool:
        return any(kind_of(part) == "audio" for part in media_parts(request.prompt))

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        opening = await await_prompt(request, chunks)
        if opening.finish_reason is not None:
            yield opening
            return
        language = self._whisper.language_token(request.read_stage_options(_Asked).language) or self._language
        transcripts: list[str] = []
        with Ending(chunks) as ending:
            for samples in await asyncio.to_thread(self._recordings, opening.prompt):
                transcript = ""
                async for text in self._listen(samples, language):
                    if last := ending.chunk():
                        yield last
                        return
                    if text := text if transcript else text.lstrip():
                        yield Chunk(text="\n" + text if transcripts and not transcript else text)
                        transcript += text
                transcripts.append(transcript)
        if request.readers:
            yield Chunk(prompt=_in_words(opening.prompt, iter(transcripts)), finish_reason="stop")

    def _recordings(self, prompt: object) -> list[np.ndarray]:
        from omni.media.audio import prompt_audio

        # Only the audio: the other media are for a later stage to fetch, under its own limits.
        parts = [part for part in media_parts(prompt) if kind_of(part) == "audio"]
        try:
            return prompt_audio([{"content": parts}], self._whisper.sample_rate, self._limits)
        except ValueError as error:
            raise RequestError(str(error)) from None

    async def _listen(self, samples: np.ndarray, language: str | None) -> AsyncIterator[str]:
        from omni.pipeline.whisper import Window

        features = await asyncio.to_thread(self._whisper.features, samples)
        is_long = features.shape[1] > self._whisper.window_frames
        while features.shape[1]:
            text, num_frames, language = await self._batcher.submit(Window(features, language, is_long))
            features = features[:, num_frames:]
            yield text


def _in_words(messages: Any, transcripts: Iterator[str]) -> list[Any]:
    def rewrite(content: list[Any]) -> list[Any]:
        return [{"type": "text", "text": next(transcripts)} if kind_of(part) == "audio" else part for part in content]

    return [
        message | {"content": rewrite(message["content"])}
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        else message
        for message in messages
    ]

"""The stage that turns speech into text."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np

from omni.client.chunks import Chunk
from omni.client.media import map_parts
from omni.errors import LaunchError, RequestError, reraising
from omni.media.live_transcript import LiveTranscript
from omni.media.parts import kind_of, media_parts
from omni.media.voice_activity import Turn, VoiceActivity
from omni.pipeline.own_server import OwnServer, SpeechModelStage, check_names
from omni.pipeline.stage import Ending, Request, await_prompt
from omni.pipeline.stages.listening import LiveAudio
from omni.pipeline.transcription.transcriber import Asked, Transcriber

_WINDOW_POSITIONS = 2048  # of the KV cache: a window's source, and the longest transcript of it


class Transcribe(SpeechModelStage):
    """Yields the transcript of a chat's audio parts, then the chat with each one's words in its place.

    A live request's audio is transcribed as it comes, and becomes a last user message.
    """

    role = "transcribe"

    def __init__(
        self,
        model: str = "openai/whisper-tiny",
        device: str = "auto",
        dtype: str = "auto",
        language: str | None = None,
        max_batch_size: int = 16,
        skip_silence: bool = True,
        **settings: Any,
    ) -> None:
        """`settings` are those of the server that it starts for its model."""
        check_names(settings, ["language", "max_batch_size", "skip_silence"])
        sizes = {"max_num_seqs": max_batch_size, "kv_cache_tokens": max_batch_size * _WINDOW_POSITIONS}
        self._server = OwnServer({"model": model, "device": device, "dtype": dtype, **sizes, **settings})
        self._limits, self._language, self._skips_silence = self._server.config, language, skip_silence

    async def start(self) -> None:
        client = await self._server.start(self)
        if (whisper := (await client.info()).transcription) is None:
            raise LaunchError(f"model {self._limits.model!r} transcribes nothing: use one such as openai/whisper-tiny")
        with reraising(ValueError, LaunchError):
            whisper.language_named(self._language or "en")
        self._transcriber = Transcriber(client, whisper, skips_silence=self._skips_silence)
        VoiceActivity()  # loads the model

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.is_live or any(kind_of(part) == "audio" for part in media_parts(request.prompt))

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        asked = request.read_stage_options(Asked)
        asked.language = asked.language or self._language
        asked.cache_salt = asked.cache_salt or request.options.cache_salt
        hear = self._hear_live if request.is_live else self._hear_parts
        async with aclosing(hear(request, chunks, asked)) as heard:
            async for chunk in heard:
                yield chunk

    async def _hear_parts(
        self, request: Request, chunks: AsyncIterator[Chunk], asked: Asked
    ) -> AsyncGenerator[Chunk, None]:
        opening = await await_prompt(request, chunks)
        if opening.finish_reason is not None:
            yield opening
            return
        transcripts: list[str] = []
        with Ending(chunks) as ending:
            for samples in await asyncio.to_thread(self._recordings, opening.prompt):
                transcript = ""
                async for chunk in self._transcriber.hear(samples, asked, request.options.metadata):
                    if last := ending.chunk():
                        yield last
                        return
                    if (text := chunk.text) or chunk.data:
                        yield replace(chunk, text="\n" + text if text and transcripts and not transcript else text)
                        transcript += text
                transcripts.append(transcript)
        if request.readers:
            prompt = _in_words(opening.prompt, iter(transcripts))
            yield Chunk(prompt=prompt, transcripts=transcripts, finish_reason="stop")

    async def _hear_live(
        self, request: Request, chunks: AsyncIterator[Chunk], asked: Asked
    ) -> AsyncGenerator[Chunk, None]:
        async def transcribe(samples: np.ndarray) -> str:
            return "".join([chunk.text async for chunk in self._transcriber.hear(samples, asked, {})])

        async def record() -> None:
            try:
                async for frames in audio:
                    for frame in frames:
                        turn.add(frame)
                    if turn.seconds > (limit := self._limits.max_media_s):
                        raise RequestError(f"the live audio is longer than {limit:g} s (max_media_s)")
                    transcript.update()
            except BaseException:
                transcript.drop_rest()
                raise
            (transcript.drop_rest if audio.ending else transcript.finish)()

        history = _checked_history(request, asked)
        audio, turn, text = LiveAudio(chunks), Turn(), ""
        transcript = LiveTranscript(turn, transcribe)
        recording = asyncio.create_task(record())
        try:
            async for piece in transcript.pieces():
                text += piece
                yield Chunk(text=piece)
            await recording
        finally:
            recording.cancel()
            transcript.close()
        if audio.ending:
            yield audio.ending
        elif request.readers:
            yield Chunk(prompt=[*history, {"role": "user", "content": text}], transcripts=[text], finish_reason="stop")

    def _recordings(self, prompt: object) -> list[np.ndarray]:
        from omni.media.audio import prompt_audio

        # Only the audio: the other media are for a later stage to fetch, under its own limits.
        parts = [part for part in media_parts(prompt) if kind_of(part) == "audio"]
        with reraising(ValueError, RequestError):
            return prompt_audio([{"content": parts}], self._transcriber.sample_rate, self._limits)


def _checked_history(request: Request, asked: Asked) -> list[Any]:
    history = [] if request.prompt is None else request.prompt
    if not (isinstance(history, list) and all(isinstance(message, dict) for message in history)):
        raise RequestError("live audio becomes a chat's last message, so the prompt must be a chat, or be left out")
    if any(kind_of(part) == "audio" for part in media_parts(history)):
        raise RequestError("the chat before live audio can't hold recordings: give their transcripts")
    if asked.timestamps:
        raise RequestError("timestamps need a whole recording, and this request is live")
    return history


def _in_words(messages: Any, transcripts: Iterator[str]) -> list[Any]:
    def in_words(part: Any) -> Any:
        return {"type": "text", "text": next(transcripts)} if kind_of(part) == "audio" else part

    return map_parts(messages, in_words)

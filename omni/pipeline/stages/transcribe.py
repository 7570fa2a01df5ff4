"""The stage that turns speech into text."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from omni.client.chunks import Chunk
from omni.client.media import map_parts
from omni.config import ServerConfig
from omni.errors import RequestError, reraising
from omni.media.live_transcript import LiveTranscript
from omni.media.parts import kind_of, media_parts
from omni.media.voice_activity import Turn, VoiceActivity, has_speech
from omni.pipeline.batcher import Batcher
from omni.pipeline.stage import Ending, Request, Stage, await_prompt
from omni.pipeline.stages.listening import LiveAudio

_LIMITS = ("allowed_media_hosts", "max_media_items", "max_media_s")
_MAX_PROMPT_CHARS = 65_536
_SILENCE_OVERLAP_FRAMES = 100  # a word may be just beginning as a silent window ends


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    language: str | None = None
    prompt: Annotated[str, msgspec.Meta(max_length=_MAX_PROMPT_CHARS)] = ""
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    timestamps: bool = False


class Transcribe(Stage):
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
        **limits: Any,
    ) -> None:
        from omni.pipeline.stages.whisper import Whisper

        self._limits = ServerConfig.from_options(limits)
        self._whisper = Whisper(model, device, dtype)
        self._language = self._whisper.language_token(language)
        self._batcher = Batcher(self._whisper.hear, max_batch_size)
        self._skips_silence = skip_silence
        VoiceActivity()  # loads the model

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        known = ("model", "device", "dtype", "language", "max_batch_size", "skip_silence", *_LIMITS)
        for name in options.keys() - known:
            raise ValueError(f"unknown option {name!r}: choose from {', '.join(known)}")
        ServerConfig.from_options({name: options[name] for name in options.keys() & {"device", "dtype", *_LIMITS}})

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.is_live or any(kind_of(part) == "audio" for part in media_parts(request.prompt))

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        asked = request.read_stage_options(_Asked)
        hear = self._hear_live if request.is_live else self._hear_parts
        async with aclosing(hear(request, chunks, asked)) as heard:
            async for chunk in heard:
                yield chunk

    async def _hear_parts(
        self, request: Request, chunks: AsyncIterator[Chunk], asked: _Asked
    ) -> AsyncGenerator[Chunk, None]:
        opening = await await_prompt(request, chunks)
        if opening.finish_reason is not None:
            yield opening
            return
        transcripts: list[str] = []
        with Ending(chunks) as ending:
            for samples in await asyncio.to_thread(self._recordings, opening.prompt):
                transcript = ""
                async for chunk in self._listen(samples, asked, request.options.metadata):
                    if last := ending.chunk():
                        yield last
                        return
                    if (text := chunk.text if transcript else chunk.text.lstrip()) or chunk.data:
                        yield replace(chunk, text="\n" + text if text and transcripts and not transcript else text)
                        transcript += text
                transcripts.append(transcript)
        if request.readers:
            prompt = _in_words(opening.prompt, iter(transcripts))
            yield Chunk(prompt=prompt, transcripts=transcripts, finish_reason="stop")

    async def _hear_live(
        self, request: Request, chunks: AsyncIterator[Chunk], asked: _Asked
    ) -> AsyncGenerator[Chunk, None]:
        async def transcribe(samples: np.ndarray) -> str:
            return "".join([chunk.text async for chunk in self._listen(samples, asked, {})])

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
            return prompt_audio([{"content": parts}], self._whisper.sample_rate, self._limits)

    async def _listen(self, samples: np.ndarray, asked: _Asked, metadata: dict[str, str]) -> AsyncIterator[Chunk]:
        """A chunk for each window. With `timestamps`, one for each segment, and a last that sums the recording up."""
        from omni.pipeline.stages.whisper import Decoding, Window

        whisper, hop = self._whisper, self._whisper.frame_samples
        language = whisper.language_token(asked.language) or self._language
        features = await asyncio.to_thread(whisper.features, samples)
        prompt_ids = await asyncio.to_thread(whisper.prompt_ids, asked.prompt)
        is_long = features.shape[1] > whisper.window_frames
        decoding = Decoding(asked.timestamps or is_long, prompt_ids, asked.temperature)
        seek, duration = 0, len(samples) / whisper.sample_rate
        while seek < len(samples) // hop:
            sound = samples[seek * hop : (seek + whisper.window_frames) * hop]
            if self._skips_silence and not await asyncio.to_thread(has_speech, sound):
                seek += whisper.window_frames - _SILENCE_OVERLAP_FRAMES
                yield Chunk()
                continue
            heard = await self._batcher.submit(Window(features[:, seek:], language, decoding, asked.timestamps))
            if asked.timestamps:
                for text, tokens, *frames in heard.segments:
                    start, end = (min((seek + frame) * hop / whisper.sample_rate, duration) for frame in frames)
                    facts = {"start": start, "end": end, "seek": seek, "temperature": asked.temperature}
                    yield Chunk(text=text).with_data(tokens=tokens, **facts, **heard.scores)
            else:
                yield Chunk(text=heard.text)
            seek, language = seek + heard.num_frames, heard.language
        if asked.timestamps:
            yield Chunk(metadata=metadata | {"language": whisper.language_name(language)}).with_data(duration=duration)


def _checked_history(request: Request, asked: _Asked) -> list[Any]:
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

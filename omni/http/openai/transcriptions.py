"""`/v1/audio/transcriptions` and `/translations`: a transcript as text, with its times, or as subtitles."""

import asyncio
import html
import reprlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from omni.client.chunks import Chunk
from omni.errors import RequestError, reraising
from omni.http.core.bodies import Fields
from omni.http.core.replies import Json, event_stream
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service
from omni.http.openai.speech import options_for_stage
from omni.pipeline.transcription.transcriber import Asked, Transcriber

router = Router()

_SEGMENT_FIELDS = ("seek", "start", "end", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")


class TranscriptionRequest(Body):
    media_type = "multipart/form-data"

    file: Annotated[Any, msgspec.Meta(extra_json_schema={"type": "string", "format": "binary"})]
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: Literal["true", "false"] = "false"
    temperature: str = "0"  # a form holds only text
    timestamp_granularities: list[Literal["segment", "word"]] = []

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        """The recording becomes a part of a chat."""
        async with request.form() as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise RequestError("the body must be multipart/form-data, with the recording in `file`")
            fields: Fields = {name: form[name] for name in form if not name.endswith("[]")}
            fields |= {name.removesuffix("[]"): form.getlist(name) for name in form if name.endswith("[]")}
            return fields | {"file": await _audio_part(file)}

    def __post_init__(self) -> None:
        if self.stream == "true" and self.is_timed:
            raise RequestError(f'response_format {self.response_format!r} can\'t be streamed: use "json" or "text"')
        if self.timestamp_granularities and not self.is_timed:
            raise RequestError('timestamp_granularities needs response_format "verbose_json"')

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")

    @property
    def stage_options(self) -> dict[str, Any]:
        """Only what is set, since a custom stage may know none of them."""
        try:
            temperature = float(self.temperature)
        except ValueError:
            raise RequestError(f"temperature is {reprlib.repr(self.temperature)}: it must be from 0 to 1") from None
        given = {"language": self.language, "prompt": self.prompt, "temperature": temperature}
        times = {"timestamps": self.is_timed, "word_timestamps": "word" in self.timestamp_granularities}
        return {name: value for name, value in (given | times).items() if value}


@router.route("POST", "/v1/audio/transcriptions")
async def create_transcription(service: Service, body: TranscriptionRequest) -> Response:
    """Speech to text. Needs Whisper, or a pipeline that transcribes."""
    return await _respond(service, body, "transcribe")


@router.route("POST", "/v1/audio/translations")
async def create_translation(service: Service, body: TranscriptionRequest) -> Response:
    """Speech in any language to English text. Needs a multilingual Whisper, alone or in a pipeline."""
    return await _respond(service, body, "translate")


async def _respond(service: Service, body: TranscriptionRequest, task: str) -> Response:
    heard = _hear(service, body.file, body.stage_options | ({} if task == "transcribe" else {"task": task}))

    async def events() -> AsyncGenerator[dict[str, str], None]:
        text = ""
        async with aclosing(heard):
            async for chunk in heard:
                if chunk.text:
                    text += chunk.text
                    yield {"type": "transcript.text.delta", "delta": chunk.text}
        yield {"type": "transcript.text.done", "text": text}

    if body.stream == "true":
        return event_stream(events())
    chunks = [chunk async for chunk in heard]
    if not body.is_timed:
        text = "".join(chunk.text for chunk in chunks)
        return Json({"text": text}) if body.response_format == "json" else PlainTextResponse(text + "\n")
    transcript: dict[str, Any] = {"task": task} | _verbose(chunks, has_words="word" in body.timestamp_granularities)
    if body.response_format == "verbose_json":
        return Json(transcript)
    return PlainTextResponse(_subtitles(transcript["segments"], body.response_format))


async def _hear(service: Service, part: dict[str, Any], asked: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
    """Through the pipeline's stage, or on a lone Whisper as that stage would."""
    prompt = [{"role": "user", "content": [part]}]
    if service.info.stages or (whisper := service.info.transcription) is None:
        async with service.client.stream(prompt, **options_for_stage("transcribe", service.info, asked)) as chunks:
            async for chunk in chunks:
                yield chunk
        return
    from omni.media.audio import prompt_audio  # FFmpeg would slow every gateway's start

    with reraising(ValueError, RequestError):
        checked = msgspec.convert(asked, Asked)
        (samples,) = await asyncio.to_thread(prompt_audio, prompt, whisper.sample_rate, service.config)
    async with aclosing(Transcriber(service.client, whisper).hear(samples, checked, {})) as heard:
        async for chunk in heard:
            yield chunk


async def _audio_part(file: UploadFile) -> dict[str, Any]:
    """Raw samples have no header to tell them by, so the upload's type or name must say what they are."""
    if file.content_type == "audio/pcm" or (file.filename or "").lower().endswith((".pcm", ".pcm16")):
        return {"type": "input_audio", "input_audio": {"data": await file.read(), "format": "pcm16"}}
    return {"type": "audio", "audio": await file.read()}


def _verbose(chunks: Sequence[Chunk], *, has_words: bool) -> dict[str, Any]:
    """`chunks` are those of a `Transcribe` that was asked for `timestamps`."""
    summary = next((chunk for chunk in chunks if "duration" in chunk.data), None)
    if summary is None:
        raise RequestError('this pipeline\'s transcriber gives no times: set response_format to "json" or "text"')
    segments, words, text = list[dict[str, Any]](), [], ""
    for chunk in chunks:
        text += chunk.text
        if "word_start" in chunk.data:
            times = {name: chunk.data[f"word_{name}"].item() for name in ("start", "end")}
            words.append({"word": chunk.text.strip(), **times})
        elif "start" in chunk.data:
            facts = {name: chunk.data[name].item() for name in _SEGMENT_FIELDS}
            segments.append({"id": len(segments), "text": text, "tokens": chunk.data["tokens"].tolist(), **facts})
            text = ""
    return {
        "language": (summary.metadata or {}).get("language", ""),
        "duration": summary.data["duration"].item(),
        "text": "".join(chunk.text for chunk in chunks),
        "segments": segments,
        **({"words": words} if has_words else {}),
    }


def _subtitles(segments: Sequence[dict[str, Any]], format_name: str) -> str:
    cues = ["WEBVTT\n\n"] if format_name == "vtt" else []
    for number, segment in enumerate(segments, 1):
        span = f"{_clock(segment['start'])} --> {_clock(segment['end'])}"
        line = " ".join(segment["text"].split())  # a blank line would end the cue
        if format_name == "vtt":
            cues.append(f"{span}\n{html.escape(line, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{span.replace('.', ',')}\n{line}\n\n")
    return "".join(cues)


def _clock(time: float) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{milliseconds:03}"

"""`/v1/audio/speech`, and the spoken replies of chats."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec
from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.errors import current_request, new_id
from omni.http.core.replies import Streamed
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service, stages_with
from omni.pipeline.recital import Recital
from omni.program.program import Program
from omni.program.steer import Steer
from omni.transport.info import Info

router = Router()

_MAX_SPEECH_CHARS = 4096


class VoiceId(msgspec.Struct, forbid_unknown_fields=True):
    id: str


class _Reference(msgspec.Struct, forbid_unknown_fields=True):
    audio_path: str  # a URL
    text: str | None = None


class SpeechRequest(Body):
    switched_off = {"stream_format": "audio", "instructions": ""}

    input: str
    voice: str | VoiceId | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"] = "mp3"
    speed: float = 1.0
    # As in sglang-omni.
    stream: bool = False
    ref_audio: str | None = None
    ref_text: str | None = None
    references: Annotated[list[_Reference], msgspec.Meta(max_length=1)] = []
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_new_tokens: int | None = None
    # Our own.
    steer: list[Steer] | None = None
    program: Program | str | None = None

    def __post_init__(self) -> None:
        if len(self.input) > _MAX_SPEECH_CHARS:
            raise RequestError(
                f"input has {len(self.input)} characters, and the limit is {_MAX_SPEECH_CHARS}: split it"
            )
        if self.stream and self.response_format in ("wav", "flac"):
            raise RequestError(f'response_format {self.response_format!r} can\'t be streamed: use "pcm" or "opus"')
        if self.references and (self.ref_audio is not None or self.ref_text is not None):
            raise RequestError("references holds what ref_audio and ref_text do: give one or the other")

    def voice_options(self, service: Service) -> dict[str, Any]:
        given = next(iter(self.references), None)
        audio, text = (given.audio_path, given.text) if given else (self.ref_audio, self.ref_text)
        named = voice_options(service, self.voice)
        if audio is not None and "ref_audio" in named:
            raise RequestError("voice names an upload, and ref_audio is another recording: give one")
        return named | _given(ref_audio=audio, ref_text=text)

    @property
    def model_options(self) -> dict[str, Any]:
        """Only what is set, since a stage may know none of them."""
        sampling = _given(seed=self.seed, temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)
        return sampling | _given(max_tokens=self.max_new_tokens, steer=self.steer, program=self.program)


class ChatAudio(msgspec.Struct, forbid_unknown_fields=True):
    """A chat's `audio` field."""

    voice: str | VoiceId | None = None
    format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm16"] | None = None


@router.route("POST", "/v1/audio/speech")
async def create_speech(service: Service, body: SpeechRequest) -> Response:
    """Text to speech. Needs a model that speaks, alone or in a pipeline."""
    encoder = _Encoder(body.response_format)

    async def pieces() -> AsyncGenerator[bytes, None]:
        async with aclosing(_speak(service, body)) as chunks:
            async for chunk in chunks:
                if chunk.finish_reason == "length" and body.max_new_tokens is None:  # a sound file can't say so
                    raise RequestError("the model reached its limit of frames before the end of a passage: try again")
                if piece := await encoder.push(chunk):
                    yield piece

    return Streamed(pieces(), encoder.media_type)


def _speak(service: Service, body: SpeechRequest) -> AsyncGenerator[Chunk, None]:
    voice, own = body.voice_options(service), body.model_options
    if (speech := service.info.speech) is None:
        options = options_for_stage("speak", service.info, own | ({} if body.speed == 1 else {"speed": body.speed}))
        return _through_stage(service, body.input, voice | options)
    if body.speed != 1:
        raise RequestError(f"speed is {body.speed:g}, and this model sets its own pace: leave it out")
    if not body.input.strip():
        raise RequestError("input must be text, and not empty")
    return Recital(service.client, speech, voice | own).say(body.input)


async def _through_stage(service: Service, text: str, options: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
    async with service.client.stream(text, **options) as stream:
        async for chunk in stream:
            yield chunk


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


class SpokenReply:
    """Writes the `audio` of one choice's message, or of each of its deltas."""

    def __init__(self, audio: ChatAudio | None, *, stream: bool) -> None:
        name = (audio and audio.format) or ("pcm16" if stream else "wav")
        self._encoder = _Encoder(name)
        self._id = new_id("audio")

    async def write(self, chunk: Chunk) -> dict[str, Any]:
        data = await self._encoder.push(chunk)  # JSON writes bytes as base64
        expiry = {} if chunk.finish_reason is None else {"expires_at": int(time.time())}  # nothing is stored
        return {"id": self._id, "data": data, "transcript": chunk.text, **expiry}


class _Encoder:
    def __init__(self, format_name: str) -> None:
        from omni.media import audio_streams  # FFmpeg would slow every gateway's start

        format_name = format_name.removesuffix("16")  # OpenAI's routes differ in their name for raw samples
        self.media_type = audio_streams.FORMATS[format_name].media_type
        self._encoder = audio_streams.AudioEncoder(format_name)

    async def push(self, chunk: Chunk) -> bytes:
        last = chunk.finish_reason is not None
        return await asyncio.to_thread(self._encoder.push, chunk.data.get("audio"), chunk.sample_rate, last=last)


def voice_options(service: Service, voice: str | VoiceId | None) -> dict[str, Any]:
    return service.voices.options(voice.id if isinstance(voice, VoiceId) else voice)


def options_for_stage(role: str, info: Info, own: dict[str, Any]) -> dict[str, Any]:
    """The client options of a request to the first stage with this role, and to no other."""
    if not (stages := stages_with(role, info)):
        raise RequestError(f"this route needs a pipeline with a {role.title()} stage, such as configs/voice.yaml")
    return {"request_id": current_request.get().request_id, "stages": stages[:1], "stage_options": {stages[0]: own}}

"""`/v1/audio/speech`, and the spoken replies of chats."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any, Literal

import msgspec
from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.errors import current_request, new_id
from omni.http.core.replies import Streamed
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service, stages_with
from omni.transport.info import Info

router = Router()

_MAX_SPEECH_CHARS = 4096
# OpenAI's clients must name a voice, and know only these. Each means the stage's default.
_OPENAI_VOICES = frozenset(
    ("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse")
)


class VoiceId(msgspec.Struct, forbid_unknown_fields=True):
    id: str


class SpeechRequest(Body):
    switched_off = {"stream_format": "audio", "instructions": ""}

    input: str
    voice: str | VoiceId | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"] = "mp3"
    speed: float = 1.0


class ChatAudio(msgspec.Struct, forbid_unknown_fields=True):
    """A chat's `audio` field."""

    voice: str | VoiceId | None = None
    format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm16"] | None = None


@router.route("POST", "/v1/audio/speech")
async def create_speech(service: Service, body: SpeechRequest) -> Response:
    """Text to speech. Needs a pipeline that speaks."""
    options = options_for_stage("speak", service.info, {} if body.speed == 1 else {"speed": body.speed})
    if len(body.input) > _MAX_SPEECH_CHARS:
        raise RequestError(f"input has {len(body.input)} characters, and the limit is {_MAX_SPEECH_CHARS}: split it")
    encoder = _Encoder(body.response_format)

    async def pieces() -> AsyncGenerator[bytes, None]:
        async with service.client.stream(body.input, speaker=speaker_of(body.voice), **options) as chunks:
            async for chunk in chunks:
                if piece := await encoder.push(chunk):
                    yield piece

    return Streamed(pieces(), encoder.media_type)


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


def speaker_of(voice: str | VoiceId | None) -> str | None:
    name = voice.id if isinstance(voice, VoiceId) else voice
    return None if name in _OPENAI_VOICES else name


def options_for_stage(role: str, info: Info, own: dict[str, Any]) -> dict[str, Any]:
    """The client options of a request to the first stage with this role, and to no other."""
    if not (stages := stages_with(role, info)):
        raise RequestError(f"this route needs a pipeline with a {role.title()} stage, such as configs/voice.yaml")
    return {"request_id": current_request.get().request_id, "stages": stages[:1], "stage_options": {stages[0]: own}}

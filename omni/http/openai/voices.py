"""`/v1/audio/voices`, in sglang-omni's shapes: upload a voice to clone, list them, or delete one."""

import asyncio
import reprlib
import time
from typing import Annotated, Any

import msgspec
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from omni.config import MB
from omni.errors import RequestError, reraising
from omni.http.core.bodies import Fields
from omni.http.core.errors import HttpError
from omni.http.core.replies import Json
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service, stages_with
from omni.http.core.voices import DEFAULT, MAX_SAMPLE_MB, Voice, Words

router = Router()

_RATE = 16_000  # any does, to check that a sample can be decoded


class VoiceUpload(Body):
    media_type = "multipart/form-data"

    audio_sample: Annotated[Any, msgspec.Meta(extra_json_schema={"type": "string", "format": "binary"})]
    name: str
    consent: Annotated[Words, msgspec.Meta(min_length=1)]  # the caller's own record of the speaker's
    ref_text: Words | None = None
    speaker_description: Words | None = None

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        async with request.form() as form:
            if not isinstance(file := form.get("audio_sample"), UploadFile):
                raise RequestError("the body must be multipart/form-data, with the recording in `audio_sample`")
            if (file.size or 0) > MAX_SAMPLE_MB * MB:
                raise RequestError(f"audio_sample has {file.size} bytes, and the limit is {MAX_SAMPLE_MB} MB: cut it")
            return dict(form) | {"audio_sample": (await file.read(), (file.content_type or "")[:100])}


@router.route("GET", "/v1/audio/voices")
async def list_voices(service: Service) -> Response:
    """The names that `voice` takes."""
    uploaded = [service.voices.uploaded[name] for name in sorted(service.voices.uploaded)]
    own = service.info.speech.speakers if service.info.speech else []
    names = sorted({DEFAULT, *own, *(each.name for each in uploaded)}, key=str.lower)
    return Json({"voices": names, "uploaded_voices": [each.listing for each in uploaded]})


@router.route("POST", "/v1/audio/voices")
async def upload_voice(service: Service, body: VoiceUpload) -> Response:
    """Keep a recording under a name, which then stands for its `ref_audio` and `ref_text`."""
    from omni.media.audio import decode_reference  # FFmpeg would slow every gateway's start

    if service.info.speech is None and not stages_with("speak", service.info):
        raise RequestError("this route needs a model that speaks, alone or in a pipeline")
    audio, mime_type = body.audio_sample
    with reraising(ValueError, RequestError, "bad audio_sample"):
        await asyncio.to_thread(decode_reference, audio, _RATE, service.config)
    voice = Voice(
        version=1,
        name=body.name,
        consent=body.consent,
        created_at=int(time.time()),
        mime_type=mime_type,
        ref_text=body.ref_text or None,
        speaker_description=body.speaker_description,
        audio=audio,
    )
    warning = {"warning": f"it replaced the voice that was named {voice.name}"} if service.voices.add(voice) else {}
    return Json(voice.listing | warning)


@router.route("DELETE", "/v1/audio/voices/{name}")
async def delete_voice(service: Service, name: str) -> Response:
    """Forget an uploaded voice."""
    if not service.voices.remove(name):
        raise HttpError(404, f"no uploaded voice is named {reprlib.repr(name)}")
    return Json({"success": True, "message": f"the voice {name} was deleted"})

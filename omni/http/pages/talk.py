"""What the page `/talk` asks before it opens the microphone. A browser never says why a socket was refused."""

from starlette.responses import Response

from omni.errors import RequestError
from omni.http.core.replies import Json
from omni.http.core.routing import Router
from omni.http.core.service import VOICE_COMMAND, Service, check_hears
from omni.http.openai.realtime.route import check_room

router = Router()


@router.route("GET", "/talk/check")
async def check(service: Service) -> Response:
    """Answers 200 if a spoken conversation could begin now, and otherwise says why not."""
    info = service.info
    check_hears(info)
    if set(info.stages.values()) == {"transcribe"} or (info.transcription and not info.stages):
        raise RequestError(f"this server only transcribes, and can't answer: run {VOICE_COMMAND}")
    check_room(service)
    await service.client.stats()
    return Json({"status": "ok"})

"""`/v1/realtime`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib import import_module

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni.errors import RequestError
from omni.http.core.bodies import decode_object
from omni.http.core.errors import HttpError, current_request, new_id
from omni.http.core.pacing import pause
from omni.http.core.service import Service
from omni.http.openai.realtime.events import ClientEvent, Sender, read_as
from omni.http.openai.realtime.settings import Settings
from omni.media.voice_activity import VoiceActivity
from omni.transport.caller import current_caller

MAX_EVENT_BYTES = 16 << 20  # OpenAI's own limit is 15 MiB
_MAX_UNSENT_EVENTS = 16
_LAST_WORDS_SECONDS = 1.0
_PIECE_BYTES = 1 << 16
_SUBPROTOCOL = "realtime"


async def realtime(socket: WebSocket) -> None:
    """A WebSocket that speaks OpenAI's Realtime protocol."""
    service: Service = socket.app.state.service
    if unknown := socket.query_params.keys() - {"model"}:
        raise RequestError(f"the query parameter {min(unknown)!r:.200} is not supported on this route")
    check_room(service)
    caller = current_caller.get()
    service.num_sessions[caller.name] += 1
    try:
        given = await service.with_adapter(dict(socket.query_params))
        settings = Settings.initial(service.info, id=new_id("sess"), **given)
        await asyncio.to_thread(_load_libraries)
        await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in socket.scope["subprotocols"] else None)
        with service.metrics.sessions.track_inprogress(), contextlib.suppress(WebSocketDisconnect):
            await _converse(service, socket, settings)
    finally:
        service.num_sessions[caller.name] -= 1


router = [WebSocketRoute("/v1/realtime", realtime)]


def check_room(service: Service) -> None:
    """Raises if the caller can't open another session now."""
    caller = current_caller.get()
    if caller.max_running and service.num_sessions[caller.name] >= caller.max_running:
        reason = f"the key {caller.name!r} has {caller.max_running} sessions open (max_running)"
        raise RequestError(f"{reason}: try again", retryable=True)
    counts, limit = +service.num_sessions, service.config.max_sessions
    if counts.total() >= limit and (counts[caller.name] + 1) * len({*counts, caller.name}) > limit:  # its equal part
        raise HttpError(429, f"{limit} sessions are open (--max-sessions): try again", "rate_limit_exceeded")


def _load_libraries() -> None:
    """FFmpeg and the voice detector would slow every gateway's start."""
    import_module("omni.http.openai.realtime.session")
    VoiceActivity()


async def _converse(service: Service, socket: WebSocket, settings: Settings) -> None:
    from omni.http.openai.realtime.session import Session

    async def listen() -> None:
        while (message := await socket.receive())["type"] == "websocket.receive":
            event_id = None
            current_caller.set(current_request.get().usage.caller)  # its rights may have changed
            try:
                data = message.get("bytes") or (message.get("text") or "").encode()
                fields = await decode_object(_in_pieces(data), "an event")
                event_id = given if isinstance(given := fields.get("event_id"), str) else None
                await session.handle(read_as(ClientEvent, fields))
            except Exception as error:
                sender.emit_error(error, event_id)
            await sender.drained(_MAX_UNSENT_EVENTS)
            await pause()

    sender, limit = Sender(socket), service.config.max_session_s
    session = Session(service, sender, settings)
    tasks = listening, _ = asyncio.create_task(listen()), asyncio.create_task(sender.run())
    try:
        ended, _ = await asyncio.wait(tasks, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
        if not ended:
            listening.cancel()
            session.close()
            sender.emit_error(HttpError(400, f"a session may last {limit:g} s (--max-session-s)", "session_expired"))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS_SECONDS):
                    await sender.drained()
                    await socket.close()
    finally:
        session.close()
        for task in tasks:
            task.cancel()


async def _in_pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]
        await pause()

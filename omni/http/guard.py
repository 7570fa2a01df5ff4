"""What happens around every route: the key, the body's limit, errors, counts, and stopping when the client leaves."""

import asyncio
import hmac

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni.config import MB
from omni.http.errors import HttpError, describe
from omni.http.replies import Json
from omni.http.service import Service

_OPEN_PATHS = ("/health", "/lens")  # neither runs the model, and probes and browsers send no key
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Guard:
    """Plain ASGI middleware: Starlette's own kind would put a queue between every event and its socket."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._config = service.config
        self._metrics = service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def counted(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self._metrics.requests.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            else:
                self._metrics.sent_bytes.inc(len(message.get("body", b"")))
            await send(message)

        try:
            request = Request(scope, receive)
            if scope["path"] not in _OPEN_PATHS:
                self._check_key(request.headers)
            await self._run_while_connected(scope, await self._read_body(request), receive, counted)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            status, body = describe(error)
            await Json(body, status, _ERROR_HEADERS.get(status))(scope, receive, counted)

    def _check_key(self, headers: Headers) -> None:
        if key := self._config.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
                message = "the API key is missing or wrong: send the header `Authorization: Bearer KEY`"
                raise HttpError(401, message, "invalid_api_key")

    async def _read_body(self, request: Request) -> bytes:
        def check(size: int) -> None:
            if size > self._config.max_body_mb * MB:
                limit = f"{self._config.max_body_mb:g} MB (--max-body-mb)"
                raise HttpError(413, f"the body has {size} bytes or more, and the limit is {limit}")

        check(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in request.stream():
            body += piece
            check(len(body))
        return bytes(body)

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """A disconnect cancels the route, which aborts its requests as it unwinds."""
        unread = [{"type": "http.request", "body": body}]
        departure = asyncio.ensure_future(receive())

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(departure)

        route = asyncio.ensure_future(self._app(scope, replay, send))
        departure.add_done_callback(lambda _: route.cancel())
        try:
            await route
        except asyncio.CancelledError:
            if not departure.done():
                raise
        finally:
            departure.cancel()

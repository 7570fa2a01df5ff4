"""The web application, and what happens around every route."""

import asyncio
import re
from collections import deque
from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni.config import MB
from omni.http import llama_cpp, status, tokens
from omni.http.anthropic import messages
from omni.http.core.errors import HttpError, Report, RequestLog, current_request, report
from omni.http.core.pacing import pause
from omni.http.core.replies import Json
from omni.http.core.service import Service
from omni.http.openai import chat, completions, embeddings, responses, speech, transcriptions, voices
from omni.http.openai.realtime import route as realtime
from omni.http.pages import lens, site
from omni.http.vllm import control, generate

_REQUEST_ID_HEADER = "x-request-id"

# OpenAI's and Anthropic's routes. A client whose base URL lacks "/v1" gets them too.
_VERSIONED = re.compile(r"/(completions|chat|embeddings|audio|models|realtime|responses|messages)(/|$)")
_OPENAI_MODULES = (chat, completions, responses, embeddings, transcriptions, speech, voices, realtime)
_MODULES = (*_OPENAI_MODULES, messages, status, llama_cpp, tokens, generate, control, lens, site)
_PIECE_BYTES = 1 << 16
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def create_app(service: Service) -> Starlette:
    routes = [route for module in _MODULES for route in module.router]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse})
    app.state.service = service
    app.add_middleware(_Middleware, service=service)
    if origins := service.access.origins:
        # Outermost: a browser's preflight carries no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[_REQUEST_ID_HEADER, "retry-after"],
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """The framework's own refusals."""
    assert isinstance(error, HTTPException)
    refusal = HttpError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    return _failure(request.scope, report(refusal), error.headers)


def _failure(scope: Scope, failure: Report, headers: Mapping[str, str] | None) -> Response:
    body = messages.error_body(failure) if scope["path"].startswith(messages.PATH) else {"error": failure.error}
    return Json(body, failure.status, headers)


class _Middleware:
    """Sees to access, the body's limit, the request's id, errors, counts, and a client that leaves.

    It is plain ASGI: Starlette's own kind would put a queue between every event and its socket.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, is_socket = False, scope["type"] == "websocket"
        log = RequestLog(f"{scope.get('method', 'GET')} {scope['path']}")
        current_request.set(log)
        if _VERSIONED.match(scope["path"]):
            scope["path"] = "/v1" + scope["path"]

        async def counted(message: Message) -> None:
            nonlocal started
            if is_socket and message["type"].startswith("http."):  # a refusal, in place of the upgrade
                message["type"] = "websocket." + message["type"]
            if message["type"].endswith(("http.response.start", "websocket.accept")):
                started, status = True, message.get("status", 101)
                message["headers"] = [*message["headers"], (_REQUEST_ID_HEADER.encode(), log.request_id.encode())]
                self._service.metrics.requests.labels(getattr(scope.get("route"), "path", "other"), status).inc()
            else:
                self._service.metrics.sent_bytes.inc(len(message.get("body", b"")))
            await send(message)

        try:
            if is_socket:
                self._service.access.check_socket(HTTPConnection(scope).headers, scope["subprotocols"])
                await self._app(scope, receive, counted)
            else:
                request = Request(scope, receive)
                self._service.access.check(scope["method"], scope["path"], request.headers)
                await self._run_while_connected(scope, await self._read_body(request), receive, counted)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = report(error)
            if not started:  # or else the web server breaks the connection, since the reply is unfinished
                await _failure(scope, failure, _ERROR_HEADERS.get(failure.status))(scope, receive, counted)

    async def _read_body(self, request: Request) -> deque[bytes]:
        """In pieces, so that a route can parse it with pauses."""

        def check(size: int) -> None:
            if size > (max_mb := self._service.config.max_body_mb) * MB:
                limit = f"{max_mb:g} MB (--max-body-mb)"
                raise HttpError(413, f"the body has {size} bytes or more, and the limit is {limit}")

        check(int(request.headers.get("content-length", 0)))
        pieces, size = deque([b""]), 0
        async for data in request.stream():
            size += len(data)
            check(size)
            data = pieces.pop() + data
            pieces.extend(data[start : start + _PIECE_BYTES] for start in range(0, len(data) + 1, _PIECE_BYTES))
        return pieces

    async def _run_while_connected(self, scope: Scope, unread: deque[bytes], receive: Receive, send: Send) -> None:
        """A disconnect cancels the route, which aborts its requests as it unwinds."""
        departure = asyncio.ensure_future(receive())

        async def receive_unread() -> Message:
            if not unread:
                return await asyncio.shield(departure)
            await pause()
            return {"type": "http.request", "body": unread.popleft(), "more_body": bool(unread)}

        route = asyncio.ensure_future(self._app(scope, receive_unread, send))
        departure.add_done_callback(lambda _: route.cancel())
        try:
            await route
        except asyncio.CancelledError:
            if not departure.done():
                raise
        finally:
            departure.cancel()

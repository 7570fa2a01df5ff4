"""What happens around every route."""

import asyncio
import math
import re
from collections import deque
from collections.abc import Mapping

import msgspec
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni.config import MB
from omni.errors import RequestError
from omni.http.anthropic import messages
from omni.http.core.access import Grant
from omni.http.core.errors import HttpError, Report, RequestLog, current_request, report
from omni.http.core.pacing import pause
from omni.http.core.replies import Json
from omni.http.core.service import Service
from omni.transport.access_log import AccessLog
from omni.transport.caller import current_caller
from omni.transport.telemetry import Traces, within

REQUEST_ID_HEADER = "x-request-id"

# OpenAI's and Anthropic's routes. A client whose base URL lacks "/v1" gets them too.
_VERSIONED = re.compile(r"/(completions|chat|embeddings|audio|models|realtime|responses|messages)(/|$)")
_PROBES = ("/health", "/metrics")  # which would crowd out the traces of requests
_PIECE_BYTES = 1 << 16
_MAX_ID_CHARS = 256
_POLICY_VIOLATION = 1008


def refusal(scope: Scope, failure: Report, headers: Mapping[str, str] | None) -> Response:
    return Json(_error_body(scope, failure), failure.status, headers)


def _error_body(scope: Scope, failure: Report) -> object:
    return messages.error_body(failure) if scope["path"].startswith(messages.PATH) else {"error": failure.error}


class _Reply:
    """The way out for one request, which notes what has been sent."""

    def __init__(self, service: Service, scope: Scope, log: RequestLog, send: Send) -> None:
        self.status: int | None = None
        self.is_whole = False
        self._is_event_stream = False
        self._service, self._scope, self._log, self._send = service, scope, log, send

    @property
    def route(self) -> str:
        return getattr(self._scope.get("route"), "path", "other")

    async def send(self, message: Message) -> None:
        if self._scope["type"] == "websocket" and message["type"].startswith("http."):  # in place of the upgrade
            message["type"] = "websocket." + message["type"]
        if message["type"].endswith(("http.response.start", "websocket.accept")):
            self.status = message.get("status", 101)
            self._is_event_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
            shown_id = self._log.shown_id.encode("latin-1")
            message["headers"] = [*message["headers"], (REQUEST_ID_HEADER.encode(), shown_id)]
            self._service.metrics.requests.labels(self.route, self.status).inc()
        else:
            self._service.metrics.sent_bytes.inc(len(message.get("body", b"")))
            self.is_whole = not message.get("more_body")
        await self._send(message)

    async def fail(self, error: Exception, receive: Receive) -> None:
        """A reply that has begun, and has no way to say why it ends, is left for the web server to break."""
        failure = report(error)
        if self.status is None:
            wait_s = math.ceil((isinstance(error, RequestError) and error.retry_after_s) or 1)
            headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": str(wait_s)}}.get(failure.status)
            await refusal(self._scope, failure, headers)(self._scope, receive, self.send)
        elif failure.status == 401 and self.status == 101:
            await self.send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": str(error)})
        elif failure.status == 401 and self._is_event_stream:
            event = b"event: error\ndata: %b\n\n" % msgspec.json.encode(_error_body(self._scope, failure))
            await self.send({"type": "http.response.body", "body": event})


class Middleware:
    """Sees to access, the body's limit, the request's id, errors, accounts, and a client that leaves.

    It is plain ASGI: Starlette's own kind would put a queue between every event and its socket.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        config = service.config
        self._access_log = None if config.access_log is None else AccessLog(config.access_log)
        self._traces = None if config.otlp_traces_endpoint is None else Traces(config.otlp_traces_endpoint)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, method = HTTPConnection(scope), scope.get("method", "GET")
        log = RequestLog(f"{method} {scope['path']}", is_socket=scope["type"] == "websocket")
        current_request.set(log)
        if _VERSIONED.match(scope["path"]):
            scope["path"] = "/v1" + scope["path"]
        reply = _Reply(self._service, scope, log, send)
        if self._traces is not None and scope["path"] not in _PROBES:
            self._traces.begin(log.usage, method, connection.headers)
        try:
            with within(log.usage):
                await self._serve(connection, log, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            await reply.fail(error, receive)
        finally:
            self._account(connection, method, log, reply)

    async def _serve(self, connection: HTTPConnection, log: RequestLog, receive: Receive, reply: _Reply) -> None:
        if len(given_id := connection.headers.get(REQUEST_ID_HEADER, "")) > _MAX_ID_CHARS:
            raise RequestError(f"X-Request-Id has {len(given_id)} characters, and the limit is {_MAX_ID_CHARS}")
        log.given_id, scope = given_id, connection.scope
        grant = self._grant(connection)
        current_caller.set(grant.caller)
        log.usage.caller = grant.caller
        async with self._service.access.lease(grant.key, log.usage):
            if log.is_socket:
                await self._app(scope, receive, reply.send)
            else:
                await self._run_while_connected(
                    scope, await self._read_body(Request(scope, receive)), receive, reply.send
                )

    def _account(self, connection: HTTPConnection, method: str, log: RequestLog, reply: _Reply) -> None:
        """By the route's pattern, since a path or a query may hold anything."""
        is_open_socket, usage = reply.status == 101, log.usage
        if log.has_error and not is_open_socket:  # a session outlives its errors
            usage.end("error", has_failed=True)
        else:
            usage.end("ok" if reply.is_whole or is_open_socket else "abort")
        if self._traces is not None and usage.span is not None:
            usage.span.update_name(f"{method} {reply.route}")
            about = {
                "http.request.method": method,
                "http.route": reply.route,
                "http.response.status_code": reply.status,
            }
            self._traces.end(usage, about | {"omni.request_id": log.shown_id})
        if self._access_log is not None:
            ids = {"request_id": log.shown_id, "reply_id": log.request_id}
            about = {"client": _peer(connection), "method": method, "route": reply.route, "status": reply.status}
            self._access_log.write(usage, protocol="http", **ids, **about)

    def _grant(self, connection: HTTPConnection) -> Grant:
        access, scope, peer = self._service.access, connection.scope, _peer(connection)
        if scope["type"] == "websocket":
            return access.check_socket(connection.headers, scope["subprotocols"], peer)
        return access.check(scope["method"], scope["path"], connection.headers, peer)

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


def _peer(connection: HTTPConnection) -> str:
    return "" if connection.client is None else connection.client.host

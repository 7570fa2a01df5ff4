"""The server's socket. A thread of its own reads it, so that clients hear from the server during a long step.

Whoever sends takes the socket under a lock, since a hand-over to that thread would cost more than the send.
"""

import hmac
import logging
import selectors
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import zmq

from omni.config import MB, PRIVATE, ServerConfig
from omni.errors import LaunchError
from omni.transport import framing, security
from omni.transport.info import Info
from omni.transport.mailbox import Mailbox
from omni.transport.messages import ClientMessage, Failure, Goodbye, Heartbeat, Hello, Message

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
_LINGER_MS = 1000
_COPIED_BYTES = 256 << 10  # to share a smaller frame with the library takes longer than to copy it
# As plain numbers, since arithmetic on the library's flags takes microseconds.
_LAST, _MORE, _READABLE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)
_WRONG_KEY = "the API key is missing or wrong: give the server's key as `api_key`, --api-key or $OMNI_API_KEY"


class Session:
    """One client, across all its connections."""

    def __init__(self, secret: bytes, route: bytes) -> None:
        self.secret = secret
        self.route = route
        self.attempt = -1
        self.reached_at = time.monotonic()


class Listener:
    """Binds at once. `deliver` is called on the listener's thread; each session's last message is a `Goodbye`."""

    def __init__(self, config: ServerConfig, deliver: Callable[[Session, ClientMessage], None]) -> None:
        self.max_message_bytes = int(config.max_message_mb * MB)
        self.load = 0  # told to clients, for choosing among replicas
        self._lease_s = config.lease_s
        self._api_key = (config.api_key or "").encode()
        self._deliver = deliver
        self._by_secret: dict[bytes, Session] = {}
        self._by_route: dict[bytes, Session] = {}
        self._closing = False
        self._authenticator = None
        may_leave_loopback = config.insecure or config.zmq_keys is not None
        address = "" if config.zmq == PRIVATE else security.bindable(config.zmq, may_leave_loopback=may_leave_loopback)
        # For the server's own helper processes. The folder is private to this user, so they need no CURVE keys.
        self._folder = tempfile.TemporaryDirectory(prefix="omni-")
        self.local_address = f"ipc://{self._folder.name}/server"
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        try:
            self._configure(address)
            # Before the keys are set, since an endpoint keeps the options that it was bound with.
            self._socket.bind(self.local_address)
            if config.zmq_keys is not None:
                self._authenticator = security.secure_server(self._socket, Path(config.zmq_keys))
            if address:
                self._socket.bind(address)
        except (zmq.ZMQError, LaunchError) as error:
            self._release_socket()
            if isinstance(error, LaunchError):
                raise
            reason = zmq.strerror(error.errno or 0)
            raise LaunchError(f"can't serve on {address}: {reason}. Choose another with --zmq") from None
        self.address: str = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._lock, self._mailbox = threading.RLock(), Mailbox()
        self._thread = threading.Thread(target=self._run, name="omni-listener", daemon=True)
        self._thread.start()

    def send(self, session: Session, message: Message) -> None:
        """From any thread. A message to a broken connection is lost: streams recover when the client resumes."""
        frames = framing.encode(message, share=True)
        with self._lock:  # so that the route is still this session's
            self._transmit(session.route, frames)

    def announce(self, info: Info) -> None:
        """From any thread: tell every client. One whose connection is broken learns it from its next welcome."""
        frames = framing.encode(Heartbeat(self.load, info))
        for route in list(self._by_route):
            self._transmit(route, frames)

    def close(self, reason: str = "the server shut down") -> None:
        self._mailbox.post(lambda: self._say_goodbye(reason))
        self._thread.join()
        with self._lock:
            self._release_socket()
        self._mailbox.close()
        if path := security.ipc_path(self.address):
            path.unlink(missing_ok=True)

    def _configure(self, address: str) -> None:
        socket = self._socket
        # ROUTER drops silently at its high-water mark. Credits bound memory instead.
        socket.router_mandatory, socket.sndhwm, socket.rcvhwm = True, 0, 0
        socket.maxmsgsize = self.max_message_bytes + 1024  # room for the handshake, and for CURVE's overhead
        socket.backlog, socket.copy_threshold = 1024, _COPIED_BYTES
        # Before binding. A connection that breaks as we close goes by the endpoint's own value, or else waits for ever.
        socket.linger = _LINGER_MS
        socket.ipv6 = "[" in address
        # The client's ZMQ library answers these without Python's help, however busy the client's own code is.
        socket.heartbeat_ivl = int(self._lease_s * 250)
        socket.heartbeat_timeout = int(self._lease_s * 1000)

    def _release_socket(self) -> None:
        self._socket.close()
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.term()
        self._folder.cleanup()

    def _run(self) -> None:
        next_beat = 0.0
        with selectors.DefaultSelector() as selector:
            with self._lock:
                for source in self._socket.getsockopt(zmq.FD), self._mailbox.fileno():
                    selector.register(cast(int, source), selectors.EVENT_READ)
            while not self._closing:
                try:
                    if frames := self._take():
                        self._receive(frames[0], frames[1:])
                    ready = selector.select(0 if frames else next_beat - time.monotonic())
                    if any(key.fd == self._mailbox.fileno() for key, _ in ready):
                        self._mailbox.run()
                    if time.monotonic() >= next_beat:
                        next_beat = time.monotonic() + HEARTBEAT_SECONDS
                        self._beat()
                except Exception:
                    logger.exception("dropped a message")

    def _take(self) -> list[bytes]:
        with self._lock:
            return self._socket.recv_multipart() if self._has_input() else []

    def _has_input(self) -> bool:
        return bool(cast(int, self._socket.getsockopt(zmq.EVENTS)) & _READABLE)

    def _receive(self, route: bytes, frames: list[bytes]) -> None:
        try:
            message = framing.decode(frames, ClientMessage)
        except framing.FrameError as error:
            self._transmit(route, framing.encode(Failure("invalid", str(error), error.request_id)))
            return
        if isinstance(message, Hello) and not self._admits(message):
            self._transmit(route, framing.encode(Goodbye(_WRONG_KEY)))
            return
        session = self._greet(route, message) if isinstance(message, Hello) else self._by_route.get(route)
        if session is None:
            self._transmit(route, framing.encode(Goodbye("this connection has no session: send hello first")))
        elif isinstance(message, Goodbye):
            self._end(session)
        else:
            self._deliver(session, message)

    def _admits(self, hello: Hello) -> bool:
        return not self._api_key or hmac.compare_digest(hello.api_key.encode(), self._api_key)

    def _greet(self, route: bytes, hello: Hello) -> Session | None:
        session = self._by_secret.get(hello.session) or Session(hello.session, route)
        if hello.attempt < max(session.attempt, 0):
            return None
        if (previous := self._by_route.get(route, session)) is not session:
            self._end(previous)
        self._by_route.pop(session.route, None)
        session.route, session.attempt, session.reached_at = route, hello.attempt, time.monotonic()
        self._by_route[route] = self._by_secret[session.secret] = session
        return session

    def _beat(self) -> None:
        """A session lasts as long as its connection, and then for the lease."""
        heartbeat, now = framing.encode(Heartbeat(self.load)), time.monotonic()
        for session in list(self._by_secret.values()):
            if self._transmit(session.route, heartbeat):
                session.reached_at = now
            elif now - session.reached_at > self._lease_s:
                self._end(session)

    def _end(self, session: Session) -> None:
        del self._by_secret[session.secret], self._by_route[session.route]
        with self._lock:
            session.route = b""  # the connection may go on with another session, which must not get this one's chunks
        self._deliver(session, Goodbye())

    def _say_goodbye(self, reason: str) -> None:
        self._closing = True
        for route in self._by_route:
            self._transmit(route, framing.encode(Goodbye(reason)))

    def _transmit(self, route: bytes, frames: list[bytes]) -> bool:
        with self._lock:
            if self._socket.closed:
                return False
            try:
                for frame in route, *frames[:-1]:
                    self._socket.send(frame, _MORE)
                self._socket.send(frames[-1], _LAST, copy=False)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    raise
                return False
            finally:
                if self._has_input():  # any use of the socket may take the signal that its thread is waiting for
                    self._mailbox.post(lambda: None)
            return True

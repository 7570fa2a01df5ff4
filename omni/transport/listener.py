"""The server's socket, on a thread of its own, so that clients hear from the server during a long step."""

import hmac
import logging
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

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
        self._outgoing = Mailbox()
        self._thread = threading.Thread(target=self._run, name="omni-listener", daemon=True)
        self._thread.start()

    def send(self, session: Session, message: Message) -> None:
        """From any thread. A message to a broken connection is lost: streams recover when the client resumes."""
        frames = framing.encode(message, share=True)
        self._outgoing.post(lambda: self._transmit(session.route, frames))

    def announce(self, info: Info) -> None:
        """From any thread: tell every client. One whose connection is broken learns it from its next welcome."""
        frames = framing.encode(Heartbeat(self.load, info))
        self._outgoing.post(lambda: [self._transmit(route, frames) for route in self._by_route])

    def close(self, reason: str = "the server shut down") -> None:
        self._outgoing.post(lambda: self._say_goodbye(reason))
        self._thread.join()
        self._release_socket()
        self._outgoing.close()
        if path := security.ipc_path(self.address):
            path.unlink(missing_ok=True)

    def _configure(self, address: str) -> None:
        socket = self._socket
        # ROUTER drops silently at its high-water mark. Credits bound memory instead.
        socket.router_mandatory, socket.sndhwm, socket.rcvhwm = True, 0, 0
        socket.maxmsgsize = self.max_message_bytes + 1024  # room for the handshake, and for CURVE's overhead
        socket.backlog = 1024
        socket.ipv6 = "[" in address
        # The client's ZMQ library answers these without Python's help, however busy the client's own code is.
        socket.heartbeat_ivl = int(self._lease_s * 250)
        socket.heartbeat_timeout = int(self._lease_s * 1000)

    def _release_socket(self) -> None:
        self._socket.close(linger=_LINGER_MS)
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.term()
        self._folder.cleanup()

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._outgoing.fileno(), zmq.POLLIN)
        next_beat = 0.0
        while not self._closing:
            ready = dict(poller.poll(max(0, int((next_beat - time.monotonic()) * 1000)) + 1))
            try:
                if self._outgoing.fileno() in ready:
                    self._outgoing.run()
                if self._socket in ready:
                    route, *frames = self._socket.recv_multipart()
                    self._receive(route, frames)
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + HEARTBEAT_SECONDS
                    self._beat()
            except Exception:
                logger.exception("dropped a message")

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
        session.route = b""  # the connection may go on with another session, which must not get this one's chunks
        self._deliver(session, Goodbye())

    def _say_goodbye(self, reason: str) -> None:
        self._closing = True
        for route in self._by_route:
            self._transmit(route, framing.encode(Goodbye(reason)))

    def _transmit(self, route: bytes, frames: list[bytes]) -> bool:
        try:
            self._socket.send_multipart([route, *frames], zmq.DONTWAIT, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

"""The server's socket. A thread of its own reads it, so that clients hear from the server during a long step.

Whoever sends takes the socket under a lock, since a hand-over to that thread would cost more than the send.
"""

import logging
import secrets
import selectors
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import msgspec
import zmq

from omni.config import MB, PRIVATE, ServerConfig
from omni.errors import LaunchError
from omni.transport import framing, security
from omni.transport.caller import Caller
from omni.transport.info import Info
from omni.transport.keys import REVOKED, Keyring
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

    def __init__(self, hello: Hello, caller: Caller, route: bytes) -> None:
        self.identity = caller.name, hello.session  # so that no key can resume another's session
        self.api_key = hello.api_key.encode()
        self.caller = caller if caller.name else msgspec.structs.replace(caller, client=secrets.token_hex(8))
        self.route = route
        self.attempt = -1
        self.reached_at = time.monotonic()


class Listener:
    """Binds at once. It makes its calls on its own thread, and each session's last message is a `Goodbye`."""

    def __init__(
        self, config: ServerConfig, deliver: Callable[[Session, ClientMessage], None], on_new_keys: Callable[[], None]
    ) -> None:
        self.max_message_bytes = int(config.max_message_mb * MB)
        self.load = 0  # told to clients, for choosing among replicas
        self._lease_s = config.lease_s
        self._keys = Keyring(config)
        self._deliver, self._on_new_keys = deliver, on_new_keys
        self._sessions: dict[tuple[str, bytes], Session] = {}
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
        for session in list(self._by_route.values()):
            self.send(session, Heartbeat(self.load * session.caller.admin, info.seen_by(session.caller)))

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
                        if self._keys.refresh():
                            self._follow_keys()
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
        if not isinstance(message, Hello):
            session = self._by_route.get(route)
        elif caller := self._keys.find(message.api_key.encode()):
            session = self._greet(route, message, caller)
        else:
            self._transmit(route, framing.encode(Goodbye(_WRONG_KEY)))
            return
        if session is None:
            self._transmit(route, framing.encode(Goodbye("this connection has no session: send hello first")))
        elif isinstance(message, Goodbye):
            self._end(session)
        else:
            self._deliver(session, message)

    def _greet(self, route: bytes, hello: Hello, caller: Caller) -> Session | None:
        session = self._sessions.get((caller.name, hello.session)) or Session(hello, caller, route)
        if hello.attempt < max(session.attempt, 0):
            return None
        if (previous := self._by_route.get(route, session)) is not session:
            self._end(previous)
        self._by_route.pop(session.route, None)
        session.route, session.attempt, session.reached_at = route, hello.attempt, time.monotonic()
        self._by_route[route] = self._sessions[session.identity] = session
        return session

    def _beat(self) -> None:
        """A session lasts as long as its connection, and then for the lease."""
        for_admins, for_others = framing.encode(Heartbeat(self.load)), framing.encode(Heartbeat())
        now = time.monotonic()
        for session in list(self._sessions.values()):
            if self._transmit(session.route, for_admins if session.caller.admin else for_others):
                session.reached_at = now
            elif now - session.reached_at > self._lease_s:
                self._end(session)

    def _follow_keys(self) -> None:
        for session in list(self._sessions.values()):
            if caller := self._keys.still_admits(session.api_key, session.caller):
                session.caller = caller
            else:
                self.send(session, Goodbye(REVOKED))
                self._end(session)
        self._on_new_keys()

    def _end(self, session: Session) -> None:
        del self._sessions[session.identity], self._by_route[session.route]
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

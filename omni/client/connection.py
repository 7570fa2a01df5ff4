"""The socket to one server, dialled again whenever it breaks. A thread owns it, so user code may be slow."""

import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from omni.client.exchange import Exchange
from omni.client.session import ClientSession
from omni.errors import OmniError, ServerError
from omni.transport import framing
from omni.transport.info import Info
from omni.transport.mailbox import Mailbox
from omni.transport.messages import Goodbye, Heartbeat, Hello, ServerMessage, Welcome

_HTTP_HINT = (
    "This client speaks ZMQ, not HTTP: use the first address of the server's `ready:` line (port 5555 by default)"
)
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_BREAKS = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_TICK_SECONDS = 0.2
_REDIAL_SECONDS = 0.05
_HANDSHAKES_BEFORE_GIVING_UP = 10


class LinkSettings(NamedTuple):
    timeout: float
    reconnect_s: float
    api_key: str
    curve: Mapping[int, bytes]


class _Dealer:
    """One attempt at a connection. A broken one is replaced, never reused, so nothing stale can follow a resume."""

    def __init__(self, address: str, curve: Mapping[int, bytes]) -> None:
        context: zmq.Context = zmq.Context.instance()
        self.socket = context.socket(zmq.DEALER)
        self.socket.sndhwm = self.socket.rcvhwm = 0
        self.socket.routing_id = secrets.token_hex(16).encode()  # unguessable, so no one can inherit its chunks
        self.socket.ipv6 = "[" in address
        for option, key in curve.items():
            self.socket.setsockopt(option, key)
        # Named here: pyzmq's default name comes from a file descriptor, which the next attempt may get again.
        self.monitor = self.socket.get_monitor_socket(_REFUSALS | _BREAKS, f"inproc://{secrets.token_hex(8)}")
        try:
            self.socket.connect(address)
        except zmq.ZMQError:
            self.close()
            hint = f". {_HTTP_HINT}" if address.startswith("http") else ""
            raise ServerError(f"{address} is no address: write tcp://HOST:PORT or ipc://PATH{hint}") from None

    def send(self, frames: list[bytes]) -> None:
        try:
            self.socket.send_multipart(frames, zmq.DONTWAIT, copy=False)
        except zmq.Again:
            return  # the handshake failed, and the monitor says so

    def receive(self) -> list[memoryview] | None:
        try:
            return [frame.buffer for frame in self.socket.recv_multipart(zmq.DONTWAIT, copy=False)]
        except zmq.Again:
            return None

    def broke_in_handshake(self) -> bool:
        """Call when the monitor is readable, which means that the connection broke."""
        return recv_monitor_message(self.monitor)["event"] != zmq.EVENT_DISCONNECTED

    def close(self, linger_ms: int = 0) -> None:
        if self.socket.closed:  # for a redial that then failed
            return
        self.socket.monitor(None, 0)
        self.monitor.close(linger=0)
        self.socket.close(linger=linger_ms)


class Connection:
    """The public methods are for any thread. `on_lost` gets each exchange that this server can no longer serve.

    `on_info` gets each `Info` that the server gives, and whether the server is known not to have restarted since the
    last. `mismatch` says why an exchange must not run on this server.
    """

    def __init__(
        self,
        address: str,
        link: LinkSettings,
        mismatch: Callable[["Connection", Exchange], str | None],
        on_info: Callable[["Connection", Info, bool], None],
        on_lost: Callable[[Exchange, OmniError], None],
    ) -> None:
        self.address = address
        self.first_welcome: Future[Info] = Future()
        self._on_info = on_info
        self._link = link
        self._session = ClientSession(
            address, lambda frames: self._dealer.send(frames), partial(mismatch, self), on_lost
        )
        self._arriving: set[Exchange] = set()  # started, and still in the mailbox
        self._others_load = 0
        self._secret = secrets.token_bytes(16)
        self._attempt = 0
        self._failed_handshakes = 0
        self._has_session = self._was_welcomed = False
        self._heard_at = time.monotonic()
        self._broken_at: float | None = None
        self._closing = False
        self._dealer = _Dealer(address, link.curve)
        self._mailbox = Mailbox()
        self._thread = threading.Thread(target=self._run, name="omni-connection", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        return len(self._arriving) + len(self._session.exchanges) + self._others_load

    @property
    def is_accepting(self) -> bool:
        return self._session.is_accepting

    @property
    def max_message_bytes(self) -> int:
        return self._session.welcome.max_message_bytes if self._session.welcome else sys.maxsize

    def start(self, exchange: Exchange) -> None:
        exchange.connection = self
        self._arriving.add(exchange)
        self._mailbox.post(partial(self._start, exchange))
        if self._closing:
            exchange.on_error(ServerError("the client is closed"))

    def acknowledge(self, exchange: Exchange) -> None:
        self._mailbox.post(partial(self._session.acknowledge, exchange))

    def abort(self, exchange: Exchange, *, discard: bool) -> None:
        self._mailbox.post(partial(self._session.abort, exchange, discard))

    def send_inputs(self, exchange: Exchange) -> None:
        self._mailbox.post(partial(self._session.send_inputs, exchange))

    def close(self) -> None:
        self._closing = True
        self._mailbox.post(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        error = ServerError("the client is closed")
        try:
            while not self._closing:
                self._converse()
                if not self._closing:
                    self._dealer.close()
                    time.sleep(_REDIAL_SECONDS)
                    self._dealer = _Dealer(self.address, self._link.curve)
        except Exception as fault:
            error = ServerError(f"the connection to {self.address} failed: {fault!r}")
        self._closing, self._session.is_accepting = True, False
        self._session.send(Goodbye())
        self._dealer.close(linger_ms=500 if self._session.welcome else 0)
        self._mailbox.close()
        for exchange in (*self._session.exchanges.values(), *self._arriving):
            exchange.on_error(error)
        if not self.first_welcome.done():
            self.first_welcome.set_exception(error)

    def _converse(self) -> None:
        """Use the present socket until its connection breaks or the session is lost."""
        dealer, secret = self._dealer, self._secret
        self._attempt += 1
        received = self._session.received_counts()
        hello = Hello(secret, self._attempt, received, reads_batches=True, api_key=self._link.api_key)
        dealer.send(framing.encode(hello))
        poller = zmq.Poller()
        for source in (dealer.socket, dealer.monitor, self._mailbox.fileno()):
            poller.register(source, zmq.POLLIN)
        next_tick = 0.0
        while not self._closing and self._secret == secret:
            ready = dict(poller.poll(int(_TICK_SECONDS * 1000)))
            now = time.monotonic()  # before reading, so that a pause in this process isn't taken for silence
            while self._secret == secret and (frames := dealer.receive()):
                self._heard_at = time.monotonic()
                self._receive(frames)
            if self._mailbox.fileno() in ready:  # second, so that new requests are placed by the latest news
                self._mailbox.run()
            self._session.flush_acks()
            if dealer.monitor in ready:
                self._note_break(dealer.broke_in_handshake())
                self._check_deadlines(now)
                return
            if now >= next_tick:
                next_tick = now + _TICK_SECONDS
                self._check_deadlines(now)
                self._session.tick()

    def _note_break(self, in_handshake: bool) -> None:
        self._session.suspend()
        if self._has_session and self._broken_at is None:
            self._broken_at = time.monotonic()
        self._failed_handshakes += in_handshake
        if self._failed_handshakes >= _HANDSHAKES_BEFORE_GIVING_UP and not self.first_welcome.done():
            keys = "`keys` or --keys"
            hint = f"check that {keys} holds its keys" if self._link.curve else f"if it has --zmq-keys, pass {keys}"
            hint += f". Or is that the HTTP port? {_HTTP_HINT}"
            self._lose(f"the server at {self.address} refused the handshake: {hint}")

    def _check_deadlines(self, now: float) -> None:
        if self._broken_at is not None and now - self._broken_at > self._link.reconnect_s:
            self._lose(f"lost the server at {self.address}, and could not reconnect in {self._link.reconnect_s:g} s")
        elif now - self._heard_at > self._link.timeout:
            self._lose(f"no answer from a server at {self.address} in {self._link.timeout:g} s")

    def _lose(self, reason: str) -> None:
        """Give the session up. Later requests go to a new one, if the server comes back."""
        self._session.send(Goodbye())
        self._secret, self._has_session = secrets.token_bytes(16), False
        self._session.suspend()
        self._heard_at, self._broken_at = time.monotonic(), None
        self._session.abandon(reason)
        if not self.first_welcome.done():
            self.first_welcome.set_exception(ServerError(reason))

    def _receive(self, frames: list[memoryview]) -> None:
        try:
            message = framing.decode(frames, ServerMessage, share=True)
        except framing.VersionError as error:
            versions = f"protocol version {error.version}, and this client speaks {framing.VERSION}"
            self._lose(f"the server at {self.address} speaks {versions}")
            return
        except framing.FrameError as error:
            self._lose(f"{self.address} sent something unreadable: {error}")
            return
        match message:
            case Welcome():
                self._resume(message)
            case Goodbye():
                self._lose(f"{message.reason} ({self.address})")
            case Heartbeat():
                self._others_load = max(0, message.load - len(self._session.exchanges))
                if message.info is not None and self._session.welcome is not None:
                    self._on_info(self, message.info, True)
            case _:
                self._session.receive(message)

    def _resume(self, welcome: Welcome) -> None:
        if self._has_session and not welcome.resumed:
            self._session.abandon(f"the server at {self.address} restarted, or this client's lease ran out (--lease-s)")
        self._has_session, self._was_welcomed, self._broken_at = True, True, None
        self._on_info(self, welcome.info, welcome.resumed)
        self._session.resume(welcome)
        if not self.first_welcome.done():
            self.first_welcome.set_result(welcome.info)

    def _start(self, exchange: Exchange) -> None:
        self._arriving.discard(exchange)
        if self._was_welcomed and not self._has_session and self._broken_at is None:
            self._broken_at = time.monotonic()  # a server that was lost gets one more chance to be back
        self._session.start(exchange)

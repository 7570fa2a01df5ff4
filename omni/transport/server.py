"""The server's side of the protocol, for a model, a pipeline and a stage alike. A `Handler` supplies the content."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, Self

import numpy as np

from omni.config import ServerConfig
from omni.errors import RequestError, UnavailableError
from omni.transport.info import Info
from omni.transport.ledger import Ledger
from omni.transport.listener import Listener, Session
from omni.transport.messages import (
    Abort,
    Ack,
    Call,
    ClientMessage,
    Failure,
    GetTotals,
    Goodbye,
    Hello,
    Input,
    Reply,
    Stats,
    Submit,
    Watch,
    failure_from,
)
from omni.transport.permissions import check_permitted
from omni.transport.streams import ServerStream, Streams
from omni.transport.usage import Usage

TICK_SECONDS = 0.1


class Handler(Protocol):
    """Called on the thread that runs `ProtocolServer.handle_messages`, except where a method says otherwise."""

    @property
    def info(self) -> Info: ...

    def prepare(self, message: Submit | Watch) -> Future[Any] | None:
        """On the listener's thread: start work that need not wait for a step to end. A refusal cancels it."""

    def open(self, stream: ServerStream, message: Submit | Watch, prepared: Any) -> None:
        """Begin to fill a new stream, or raise."""

    def abort(self, stream: ServerStream) -> None:
        """End a stream with a chunk that says so."""

    def drop(self, stream: ServerStream) -> None:
        """Stop producing for a stream that no one will read."""

    def answer(self, call: Call) -> Future[Any]:
        """On the listener's thread."""


class ProtocolServer:
    """Binds at once, so that a taken port fails before a model loads. Clients are welcomed once it has a handler."""

    def __init__(self, config: ServerConfig, role: str, on_post: Callable[[], object] = lambda: None) -> None:
        """`role` names its spans. `on_post` is called from any thread when `handle_messages` has new work."""
        self.handler: Handler | None = None
        self.is_draining = False
        self._on_post = on_post
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.ledger = Ledger(config, role)
        self.listener = Listener(config, self._receive, lambda: self.post(self._follow_keys))
        self.streams = Streams(config, self.listener, lambda stream: self._handler.drop(stream))

    def post(self, action: Callable[[], object]) -> None:
        """From any thread: have `handle_messages` run `action`."""
        self._inbox.put(action)
        self._on_post()

    def handle_messages(self, wait_s: float = 0) -> None:
        if self.handler is None:
            return
        with contextlib.suppress(Empty):
            if wait_s:
                self._inbox.get(timeout=wait_s)()
            for _ in range(self._inbox.qsize()):  # not those that come meanwhile, or a flood would stop the steps
                self._inbox.get_nowait()()
        self.streams.flush()

    @property
    def _handler(self) -> Handler:
        assert self.handler is not None
        return self.handler

    def _receive(self, session: Session, message: ClientMessage) -> None:
        """On the listener's thread."""
        if isinstance(message, Hello | Goodbye | Ack | Abort | Input):
            self.post(partial(self._handle, session, message))
            return
        message.caller = session.caller.acting_for(message.caller)
        if self.handler is None:
            self._refuse(session, message.request_id, UnavailableError("the model is still loading"))
        elif isinstance(message, Submit | Watch):
            self.post(partial(self._open, session, message, Usage(message.caller), self.handler.prepare(message)))
        elif isinstance(message, GetTotals):
            totals_for = partial(self.ledger.totals_for, message.caller)
            self.post(lambda: self.listener.send(session, Reply(message.request_id, totals_for())))
        else:
            try:
                check_permitted(message, self.handler.info)
                self.handler.answer(message).add_done_callback(partial(self._reply, session, message))
            except RequestError as refusal:
                self._refuse(session, message.request_id, refusal)

    def _follow_keys(self) -> None:
        self.streams.fail_outdated_watches()
        self.listener.announce(self._handler.info)

    def _handle(self, session: Session, message: Hello | Goodbye | Ack | Abort | Input) -> None:
        match message:
            case Ack():
                self.streams.acknowledge(session, message)
            case Abort():
                if (stream := self.streams.find(session, message.request_id)) and not stream.ended:
                    self._handler.abort(stream)
            case Input():
                self.streams.receive_input(session, message)
            case Hello():
                self.streams.welcome(session, message, self._handler.info.seen_by(session.caller))
            case Goodbye():
                self.streams.end_session(session)

    def _open(self, session: Session, message: Submit | Watch, usage: Usage, prepared: Future[Any] | None) -> None:
        stream = None
        try:
            if not self.streams.find(session, message.request_id):  # else it was sent twice
                self._admit(message, usage)
                stream = self.streams.open(session, message, usage)
                self._handler.open(stream, message, prepared)
                return
        except Exception as error:
            if stream is None:
                usage.end(self._refuse(session, message.request_id, error).kind, has_failed=True)
            else:
                self.streams.fail(stream, error)
        if prepared is not None:
            prepared.cancel()

    def _admit(self, message: Submit | Watch, usage: Usage) -> None:
        info = self._handler.info
        if isinstance(message, Submit):
            self.ledger.begin(message, usage, info.model)
        if self.is_draining:
            raise UnavailableError("the server is shutting down")
        check_permitted(message, info)
        if isinstance(message, Submit):
            self.ledger.quotas.admit(message, usage)

    def _reply(self, session: Session, call: Call, answer: Future[Any]) -> None:
        if answer.cancelled():
            return
        if (error := answer.exception()) is not None:
            self.listener.send(session, failure_from(error, call.request_id))
        elif isinstance(value := answer.result(), np.ndarray):
            self.listener.send(session, Reply(call.request_id, None, value))
        else:
            shown = self.ledger.stats_for(call.caller, value) if isinstance(value, Stats) else value
            self.listener.send(session, Reply(call.request_id, shown))

    def _refuse(self, session: Session, request_id: str, error: Exception) -> Failure:
        failure = failure_from(error, request_id)
        if isinstance(error, UnavailableError):  # only here: elsewhere it is about another server, such as a stage's
            failure.kind = "unavailable"
        self.listener.send(session, failure)
        return failure


class Lifetime:
    """How a server starts and ends. A subclass puts what it opens in `_resources`, and clients hear why they close."""

    def __init__(self, drain_s: float) -> None:
        self._drain_s = drain_s
        self._drain_deadline: float | None = None
        self._goodbye = "the server shut down"
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, *_: object) -> None:
        if isinstance(error, Exception):
            self._goodbye = f"the server failed: {error}"
        self._resources.close()

    def drain(self) -> None:
        """Take no new requests, and let `run` return once the rest are delivered or the deadline passes."""
        if self._drain_deadline is None:
            self._server.is_draining = True
            self._drain_deadline = time.monotonic() + self._drain_s
            self._goodbye = f"the server shut down, after waiting up to {self._drain_s:g} s (--drain-s)"

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        signal.signal(signal.SIGTERM, lambda *_: self.drain())

    def _listen(self, server: ProtocolServer) -> ProtocolServer:
        self._server = server
        self.address, self.local_address = server.listener.address, server.listener.local_address
        self._resources.callback(lambda: server.listener.close(self._goodbye))
        self._resources.callback(server.streams.note_shutdown)
        return server

    def _is_drained(self, num_requests: int) -> bool:
        return self._drain_deadline is not None and (not num_requests or time.monotonic() >= self._drain_deadline)

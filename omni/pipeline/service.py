"""The server's side of the protocol on asyncio, which a pipeline and each of its stages both speak."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from omni.config import ServerConfig
from omni.errors import RequestError
from omni.transport.failures import failure_from
from omni.transport.listener import Listener, Session
from omni.transport.messages import (
    Abort,
    Ack,
    ClientMessage,
    Detokenize,
    Failure,
    GetStats,
    Goodbye,
    Hello,
    Info,
    Reply,
    Submit,
    TokenBytes,
    Tokenize,
    Watch,
    WireChunk,
)
from omni.transport.streams import ServerStream, Streams

Call = Tokenize | Detokenize | TokenBytes | GetStats

_TICK_SECONDS = 0.1


class Outlet:
    """One stream to one reader. Once it has ended, for whatever reason, it takes no more."""

    def __init__(self, stream: ServerStream, streams: Streams, forget: Callable[[], object]) -> None:
        self.on_left: Callable[[], object] = lambda: None  # the reader aborted, or went away
        self._stream = stream
        self._streams = streams
        self._forget = forget

    @property
    def ended(self) -> bool:
        return self._stream.ended

    @property
    def has_sent(self) -> bool:
        return self._stream.channel.next_seq > 0

    async def credited(self) -> None:
        """Wait until the reader has room for another chunk."""
        channel = self._stream.channel
        while not self.ended and not channel.credit(1):
            acknowledged = asyncio.Event()
            channel.when_credited(acknowledged.set)
            await acknowledged.wait()

    def put(self, chunk: WireChunk) -> None:
        """Needs no credit, so that an end always gets through."""
        if not self.ended:
            self._streams.put(self._stream, chunk)
            asyncio.get_running_loop().call_soon(self._streams.flush)  # with whatever else this turn makes
            if self.ended:
                self._forget()

    def end(self, reason: str) -> None:
        """A chunk with no `stage`, which only marks the end."""
        self.put(WireChunk("", 0, finish_reason=reason))

    def fail(self, error: BaseException) -> None:
        if not self.ended:
            self._streams.fail(self._stream, error)


class Service(ABC):
    """Binds at once, and answers from `serve` on."""

    info: Info

    def __init__(self, config: ServerConfig, loop: asyncio.AbstractEventLoop) -> None:
        self.is_draining = False
        self._loop = loop
        self._early: list[tuple[Session, ClientMessage]] | None = []  # what came before `serve`
        self._outlets: dict[ServerStream, Outlet] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.listener = Listener(config, self._receive)
        self.streams = Streams(config, self.listener, self._dropped)

    @abstractmethod
    def open(self, message: Submit | Watch, outlet: Outlet) -> None:
        """Begin to fill a new stream, or raise."""

    @abstractmethod
    async def answer(self, call: Call) -> Any: ...

    async def serve(self, keep_going: Callable[[], bool]) -> None:
        """Asks `keep_going` ten times a second."""
        early, self._early = self._early or [], None
        for session, message in early:
            self._handle(session, message)
        try:
            while keep_going():
                await asyncio.sleep(_TICK_SECONDS)
                self.streams.evict_stalled()
        finally:
            # What is unfinished learns of the shutdown from the goodbye, and must not look aborted.
            for stream in self._outlets:
                stream.ended = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _receive(self, session: Session, message: ClientMessage) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._handle, session, message)

    def _handle(self, session: Session, message: ClientMessage) -> None:
        if self._early is not None:
            self._early.append((session, message))
            return
        match message:
            case Ack():
                self.streams.acknowledge(session, message)
            case Submit() | Watch():
                self._open(session, message)
            case Abort():
                stream = self.streams.find(session, message.request_id)
                if stream and (outlet := self._outlets.get(stream)):
                    outlet.end("abort")
                    outlet.on_left()
            case Hello():
                self.streams.welcome(session, message, self.info)
            case Goodbye():
                self.streams.end_session(session)
            case _:
                self.spawn(self._reply(session, message))

    def _open(self, session: Session, message: Submit | Watch) -> None:
        if self.streams.find(session, message.request_id):
            return  # sent twice
        if self.is_draining:
            self.listener.send(session, Failure("unavailable", "the server is shutting down", message.request_id))
            return
        try:
            stream = self.streams.open(session, message.request_id)
        except RequestError as error:
            self.listener.send(session, failure_from(error, message.request_id))
            return
        outlet = self._outlets[stream] = Outlet(stream, self.streams, lambda: self._outlets.pop(stream))
        try:
            self.open(message, outlet)
        except Exception as error:
            outlet.fail(error)

    async def _reply(self, session: Session, call: Call) -> None:
        try:
            self.listener.send(session, Reply(call.request_id, await self.answer(call)))
        except Exception as error:
            self.listener.send(session, failure_from(error, call.request_id))

    def _dropped(self, stream: ServerStream) -> None:
        self._outlets.pop(stream).on_left()

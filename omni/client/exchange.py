"""A request, a watch or a call, from its first message to its last answer."""

import os
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Protocol

import msgspec
import numpy as np

from omni.client.chunks import Chunk, Result, ResultBuilder, chunk_from, own_rows
from omni.errors import OmniError, RequestError
from omni.transport.usage import Usage
from scheduling.capture import Capture
from scheduling.delivery.chunks import ChunkBatch


class Carrier(Protocol):
    """The connection that an exchange is on. Safe in any thread."""

    def acknowledge(self, exchange: "Exchange") -> None: ...

    def abort(self, exchange: "Exchange", *, discard: bool) -> None: ...

    def send_inputs(self, exchange: "Exchange") -> None: ...


@dataclass(eq=False)
class Exchange:
    """Its `on_` methods are called on a connection's thread."""

    request_id: str
    frames: list[bytes]  # kept until an answer comes, to be sent again
    capture: Capture | None = None
    owner: object = None  # the client, which closes itself once nothing refers to it
    connection: Carrier | None = None
    num_received: int = 0
    num_consumed: int = 0
    num_acknowledged: int = 0
    num_inputs_taken: int = 0
    complete: bool = False  # its last chunk has come
    aborted: bool = False
    acks_on_receipt: bool = True
    named_by_caller: bool = False  # then an earlier request may have had the same id
    acks_soon: bool = False  # whether the server is waiting for them
    retries: bool = False  # whether an overloaded server is asked again
    retry_at: float = 0.0  # and from when
    parts: tuple[str | None, ...] = ()  # of the weights that it runs on, as `Pins` names them
    usage: Usage | None = None  # that its chunks count towards
    moves: int = 0  # how many more times it may go to another replica
    _pid: int = field(default_factory=os.getpid)

    @property
    def has_begun(self) -> bool:
        """If so, it can't start again without repeating output or lacking input."""
        return bool(self.num_received or self.num_inputs_taken)

    def check_process(self) -> None:
        """Call before waiting for an answer, which comes only to the process that asked."""
        if self._pid != os.getpid():
            raise RequestError("this request was made before a fork, and belongs to the parent process: make it again")

    def inputs_to_send(self, *, again: bool) -> list[list[bytes]]:
        """The messages of a live request that have credit. With `again`, also those that are unacknowledged."""
        return []

    def on_inputs_taken(self, count: int) -> None:
        raise NotImplementedError

    def on_chunk(self, chunks: ChunkBatch, index: int) -> None:
        raise NotImplementedError

    def on_reply(self, value: Any) -> None:
        raise NotImplementedError

    def on_error(self, error: OmniError) -> None:
        raise NotImplementedError

    def abort(self, *, discard: bool = False) -> None:
        """From any thread. With `discard`, no one will read what is still to come."""
        self.aborted = True
        self.acks_on_receipt |= discard
        if self.connection is not None:
            self.connection.abort(self, discard=discard)


@dataclass(eq=False)
class Awaited(Exchange):
    """A call or a request whose answer comes whole. Its future gets the call's value, or None at the request's end."""

    _future: Future[Any] = field(default_factory=Future)
    _builder: ResultBuilder = field(default_factory=ResultBuilder)

    @property
    def future(self) -> Future[Any]:
        self.check_process()
        return self._future

    def result(self) -> Result:
        self.future.result()
        return self._builder.build(self.request_id, self.capture)

    def abandon(self) -> None:
        """Abort it, unless it is over."""
        if not self.complete:
            self.abort(discard=True)

    def on_chunk(self, chunks: ChunkBatch, index: int) -> None:
        self._builder.add(chunks, index)
        if self.complete:
            self.on_reply(None)

    def on_reply(self, value: Any) -> None:
        with suppress(InvalidStateError):  # cancelled
            self._future.set_result(value)

    def on_error(self, error: OmniError) -> None:
        with suppress(InvalidStateError):
            self._future.set_exception(error)


class Arrival(msgspec.Struct, gc=False):  # one is made for each chunk, and a NamedTuple is slower to make
    chunk: Chunk
    rows: np.ndarray | None
    is_watched: bool  # about a watched request, and not about the watch itself
    is_last: bool


QueueEntry = Arrival | OmniError | None  # None: closed by the reader


@dataclass(eq=False)
class Queued(Exchange):
    """Holds chunks for a reader, who acknowledges each as it is taken."""

    acks_on_receipt: bool = False
    items: SimpleQueue[QueueEntry] = field(default_factory=SimpleQueue)
    widths: list[int] | None = None  # of its sites, if they differ
    wake: Callable[[], object] | None = None

    def put(self, item: QueueEntry) -> None:
        self.items.put(item)
        if wake := self.wake:
            wake()

    def on_chunk(self, chunks: ChunkBatch, index: int) -> None:
        details = chunks.details.get(index, {})
        is_watched, self.widths = "watched_id" in details, details.get("widths", self.widths)
        chunk = chunk_from(chunks, index, self.request_id)
        self.put(Arrival(chunk, own_rows(chunks, index), is_watched, self.complete))

    def on_error(self, error: OmniError) -> None:
        self.put(error)

    def note_consumed(self) -> None:
        """An ack wakes as many threads as a chunk does, so it waits for the next tick unless the server needs it."""
        self.num_consumed += 1
        if self.acks_soon and self.connection is not None:
            self.connection.acknowledge(self)

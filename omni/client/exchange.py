"""A request, a watch or a call, from its first message to its last answer."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from omni.errors import OmniError
from omni.transport.messages import WireChunk

if TYPE_CHECKING:
    from omni.client.connection import Connection


class Exchange:
    """Its `on_` methods are called on a connection's thread."""

    def __init__(self, request_id: str, frames: list[bytes]) -> None:
        self.request_id = request_id
        self.frames = frames  # kept until an answer comes, to be sent again
        self.owner: object = None  # the client, which closes itself once nothing refers to it
        self.connection: Connection | None = None
        self.num_received = 0
        self.num_consumed = 0
        self.num_acknowledged = 0
        self.complete = False  # its last chunk has come
        self.aborted = False
        self.acks_on_receipt = True
        self.named_by_caller = False  # then an earlier request may have had the same id
        self.acks_soon = False  # whether the server is waiting for them
        self.retries = False  # whether an overloaded server is asked again
        self.moves = 0  # how many more times it may go to another replica

    def on_chunk(self, chunk: WireChunk) -> None:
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


class Awaited(Exchange):
    """Resolves a future, with a call's value or with all of a request's chunks."""

    def __init__(self, request_id: str, frames: list[bytes]) -> None:
        super().__init__(request_id, frames)
        self.future: Future[Any] = Future()
        self._chunks: list[WireChunk] = []

    def on_chunk(self, chunk: WireChunk) -> None:
        self._chunks.append(chunk)
        if chunk.ends_stream:
            self.on_reply(self._chunks)

    def on_reply(self, value: Any) -> None:
        with suppress(InvalidStateError):  # cancelled
            self.future.set_result(value)

    def on_error(self, error: OmniError) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Queued(Exchange):
    """Holds chunks for a reader, who acknowledges each as it is taken."""

    def __init__(self, request_id: str, frames: list[bytes]) -> None:
        super().__init__(request_id, frames)
        self.acks_on_receipt = False
        self.items: SimpleQueue[WireChunk | OmniError | None] = SimpleQueue()  # None: closed by the reader
        self.wake: Callable[[], object] | None = None

    def put(self, item: WireChunk | OmniError | None) -> None:
        self.items.put(item)
        if wake := self.wake:
            wake()

    def on_chunk(self, chunk: WireChunk) -> None:
        self.put(chunk)

    def on_error(self, error: OmniError) -> None:
        self.put(error)

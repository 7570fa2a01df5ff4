"""The server's end of every stream: numbered chunks, kept until acknowledged and sent again after a break."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import cast

import psutil

from omni.config import MB, ServerConfig
from omni.errors import RequestError, ServerError
from omni.transport import framing
from omni.transport.info import Info
from omni.transport.listener import Listener, Session
from omni.transport.messages import (
    INPUT_WINDOW_BYTES,
    Ack,
    Chunks,
    Content,
    Delivery,
    Hello,
    Input,
    InputAck,
    SingleChunk,
    Submit,
    Watch,
    Welcome,
    failure_from,
)
from omni.transport.usage import Usage
from scheduling.delivery.chunks import ChunkBatch, ends_stream
from scheduling.delivery.credit import ByteLimit
from scheduling.delivery.outbox import Channel, Outbox

logger = logging.getLogger(__name__)


class InputQueue:
    """A live request's input: each chunk once and in order, acknowledged as it is taken."""

    def __init__(self, acknowledge: Callable[[int], object]) -> None:
        self.on_arrival: Callable[[], object] = lambda: None
        self._acknowledge = acknowledge
        self._waiting: deque[tuple[Content, int]] = deque()
        self._num_bytes = 0
        self._num_taken = 0
        self._has_ended = False

    def put(self, message: Input) -> None:
        """Raises if the client breaks the protocol."""
        if message.seq != self._num_taken + len(self._waiting):  # a repeat, or a gap that a resume will fill
            self._acknowledge(self._num_taken)  # the last acknowledgement may have been lost
            return
        if self._has_ended:
            raise RequestError("input came after its own end")
        size = sum(map(len, framing.encode(message)))
        # Twice the window, since a client may spell the same chunk in fewer bytes.
        if self._waiting and self._num_bytes + size > 2 * INPUT_WINDOW_BYTES:
            raise RequestError(f"more than {INPUT_WINDOW_BYTES} bytes of input are unacknowledged: wait for `inputack`")
        self._waiting.append((message.chunk, size))
        self._num_bytes += size
        self._has_ended = "finish_reason" in message.chunk
        self.on_arrival()

    def take(self) -> Content | None:
        if not self._waiting:
            return None
        chunk, size = self._waiting.popleft()
        self._num_bytes -= size
        self._num_taken += 1
        self._acknowledge(self._num_taken)
        return chunk


class ServerStream(Channel):
    def __init__(
        self, outbox: Outbox, share: ByteLimit, session: Session, message: Submit | Watch, usage: Usage
    ) -> None:
        super().__init__(outbox, share)
        self.session = session
        self.request_id, self.caller = message.request_id, message.caller
        self.usage = usage
        self.watch_rights = _watch_rights(session) if isinstance(message, Watch) else None
        self.failed = False
        self.inputs: InputQueue | None = None  # of a live request


class _Client:
    def __init__(self) -> None:
        self.streams: dict[str, ServerStream] = {}
        self.reads_batches = False


class Streams:
    """For one thread. `on_dropped` hears of each stream that is cut off before its end, to stop its producer."""

    def __init__(self, config: ServerConfig, listener: Listener, on_dropped: Callable[[ServerStream], None]) -> None:
        total_mb = config.max_buffered_mb or min(2048, psutil.virtual_memory().available / MB / 10)
        window_mb = config.stream_window_mb or min(64, total_mb / 16)
        self.outbox = Outbox(int(window_mb * MB), int(total_mb * MB))
        self._full = f"unread chunks fill the server's buffer of {total_mb:.4g} MB (--max-buffered-mb)"
        self._listener = listener
        self._on_dropped = on_dropped
        self._clients: dict[Session, _Client] = {}
        self._shares: dict[str, ByteLimit] = {}  # of the tenants that have streams
        self._num_streams: Counter[str] = Counter()
        self._unsent: dict[Session, list[Delivery]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.outbox.channels)

    @property
    def num_clients(self) -> int:
        return len(self._clients)

    def find(self, session: Session, request_id: str) -> ServerStream | None:
        """Names are private to a session, so no client can reach another's stream."""
        return self._clients[session].streams.get(request_id)

    def open(self, session: Session, message: Submit | Watch, usage: Usage) -> ServerStream:
        if self.outbox.is_full:
            raise RequestError(f"{self._full}: try again", retryable=True)
        request_id, tenant = message.request_id, message.caller.tenant.name
        if tenant not in self._shares:
            self._shares[tenant] = self.outbox.new_share()
        self._num_streams[tenant] += 1
        stream = ServerStream(self.outbox, self._shares[tenant], session, message, usage)
        self._clients[session].streams[request_id] = stream
        if isinstance(message, Submit) and message.is_live:
            stream.inputs = InputQueue(lambda count: self._listener.send(session, InputAck(request_id, count)))
        self._listener.load = len(self)
        return stream

    def receive_input(self, session: Session, message: Input) -> None:
        if (stream := self.find(session, message.request_id)) and not stream.ended:
            try:
                if stream.inputs is None:
                    raise RequestError("input came for a request that was submitted without `is_live`")
                stream.inputs.put(message)
            except RequestError as error:
                self.fail(stream, error)

    def put(self, streams: Sequence[ServerStream], chunks: ChunkBatch) -> None:
        """Number each chunk in its stream, and queue them for `flush`."""
        parts = [(streams, chunks)] if streams else []
        if len({stream.session for stream in streams}) > 1:
            by_session = defaultdict(list)
            for index, stream in enumerate(streams):
                by_session[stream.session].append(index)
            parts = [([streams[index] for index in each], chunks.take(each)) for each in by_session.values()]
        for own, part in parts:
            delivery = Delivery([stream.request_id for stream in own], *self.outbox.put(own, part), part)
            self._unsent[own[0].session].append(delivery)
        for index, stream in enumerate(streams):
            stream.usage.note_chunk(chunks.token_ids[index], details := chunks.details.get(index))
            if details is not None and ends_stream(details):
                stream.ended = True
                stream.usage.end(details["finish_reason"])

    def flush(self) -> None:
        """One message a client, however many of its streams have news."""
        while self._unsent:
            session, deliveries = self._unsent.popitem()
            self._send(session, _joined(deliveries))

    def fail(self, stream: ServerStream, error: BaseException) -> None:
        if not stream.ended or stream.unacknowledged:
            stream.failed, failure = True, failure_from(error, stream.request_id)
            stream.usage.end(failure.kind, has_failed=True)
            if failure.kind == "failed":
                logger.info("request %r failed: %r", stream.request_id, failure.message)
            self.flush()
            self._listener.send(stream.session, failure)
            self._close(stream)

    def acknowledge(self, session: Session, ack: Ack) -> None:
        streams = self._clients[session].streams
        for request_id, num_chunks in ack.consumed.items():
            if stream := streams.get(request_id):
                stream.acknowledge(num_chunks)
                if stream.ended and not stream.unacknowledged:
                    self._close(stream)

    def welcome(self, session: Session, hello: Hello, info: Info) -> None:
        """Begin a session, or resume it: send what the client lacks, and drop the streams that it no longer lists."""
        if not (is_resumed := session in self._clients):
            self._clients[session] = _Client()
        client = self._clients[session]
        client.reads_batches = hello.reads_batches
        # First, since dropping a request adds a chunk to the watches of it.
        for stream in list(client.streams.values()):
            if not stream.num_acknowledged <= hello.received.get(stream.request_id, -1) <= stream.next_seq:
                self._close(stream)
        self._unsent.pop(session, None)
        self._listener.send(session, Welcome(info, self._listener.max_message_bytes, is_resumed, list(client.streams)))
        # One each, so that a link that keeps breaking still makes progress.
        received: dict[Channel, int] = {stream: hello.received[name] for name, stream in client.streams.items()}
        for channel, seq, chunk in self.outbox.resend(received):
            self._send(session, Delivery([cast(ServerStream, channel).request_id], [seq], [True], chunk))

    def end_session(self, session: Session) -> None:
        for stream in list(self._clients[session].streams.values()):
            self._close(stream)
        del self._clients[session]
        self._unsent.pop(session, None)

    def fail_outdated_watches(self) -> None:
        """A watch has no end, so it would keep for ever what its key has since been denied."""
        for session, client in self._clients.items():
            for stream in [each for each in client.streams.values() if each.watch_rights]:
                if stream.watch_rights != _watch_rights(session):
                    self.fail(stream, RequestError("this key's `deny` or `may_use` has changed: watch again"))

    def note_shutdown(self) -> None:
        for client in self._clients.values():
            for stream in client.streams.values():
                stream.usage.end("unavailable", has_failed=True)

    def evict_stalled(self) -> None:
        self.outbox.compact()
        for stream in self.outbox.evictions():
            assert isinstance(stream, ServerStream)
            self.fail(stream, ServerError(f"{self._full}, and this stream was stalled longest"))

    def _send(self, session: Session, delivery: Delivery) -> None:
        self._listener.send(session, delivery if self._clients[session].reads_batches else _as_single_chunks(delivery))

    def _close(self, stream: ServerStream) -> None:
        streams = self._clients[stream.session].streams
        if streams.get(stream.request_id) is stream:
            del streams[stream.request_id]
            if not stream.ended:
                stream.ended = True
                self._on_dropped(stream)
            stream.usage.end("abort")
            stream.close()
            self._num_streams[tenant := stream.caller.tenant.name] -= 1
            if not self._num_streams[tenant]:
                del self._num_streams[tenant]
                self._shares.pop(tenant).close()
            self._listener.load = len(self)


def _watch_rights(session: Session) -> object:
    return session.caller.deny, session.caller.may_use


def _joined(deliveries: Sequence[Delivery]) -> Delivery:
    if len(deliveries) == 1:
        return deliveries[0]
    whole = Delivery([], [], [], ChunkBatch())
    for each in deliveries:
        whole.request_ids += each.request_ids
        whole.seqs += each.seqs
        whole.ack_soon += each.ack_soon
        whole.chunks.extend(each.chunks)
    return whole


def _as_single_chunks(delivery: Delivery) -> Chunks:
    chunks, singles = delivery.chunks, []
    for index, (request_id, seq) in enumerate(zip(delivery.request_ids, delivery.seqs, strict=True)):
        single = SingleChunk(request_id=request_id, seq=seq, **chunks.details.get(index, {}))
        single["token_ids"], single["text"] = chunks.token_ids[index], chunks.texts[index]
        single["positions"] = chunks.positions[index]
        if (rows := chunks.rows(index)) is not None:
            single["hidden"] = rows
        if delivery.ack_soon[index]:
            single["ack_soon"] = True
        singles.append(single)
    return Chunks(singles)

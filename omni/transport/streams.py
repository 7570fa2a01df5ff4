"""The server's end of every stream: numbered chunks, kept until acknowledged and sent again after a break."""

from collections import defaultdict
from collections.abc import Callable

import msgspec
import psutil

from omni.config import MB, ServerConfig
from omni.errors import RequestError, ServerError
from omni.transport.failures import failure_from
from omni.transport.listener import Listener, Session
from omni.transport.messages import Ack, Chunks, Hello, Info, Welcome, WireChunk
from scheduling.outbox import Budget, Channel, Outbox

POSITION_BYTES = 8
# What the server's memory pays to keep a chunk, and each log-probability in it.
_CHUNK_BYTES = 256
_LOGPROB_BYTES = 64


class ServerStream:
    def __init__(self, session: Session, request_id: str, channel: Channel) -> None:
        self.session = session
        self.request_id = request_id
        self.channel = channel
        self.ended = False  # nothing more will be sent, though some of it may be unacknowledged
        self.failed = False


class _Client:
    def __init__(self, share: Budget) -> None:
        self.share = share
        self.streams: dict[str, ServerStream] = {}
        self.welcomed = False


class Streams:
    """For one thread. `on_dropped` hears of each stream that is cut off before its end, to stop its producer."""

    def __init__(self, config: ServerConfig, listener: Listener, on_dropped: Callable[[ServerStream], None]) -> None:
        total_mb = config.max_buffered_mb or min(2048, psutil.virtual_memory().available / MB / 10)
        window_mb = config.stream_window_mb or min(64, total_mb / 16)
        self.outbox = Outbox(int(window_mb * MB), int(total_mb * MB))
        self.streamed_bytes = 0
        self._full = f"unread chunks fill the server's buffer of {total_mb:.4g} MB (--max-buffered-mb)"
        self._listener = listener
        self._on_dropped = on_dropped
        self._clients: dict[Session, _Client] = {}
        self._by_channel: dict[Channel, ServerStream] = {}
        self._unsent: dict[Session, list[WireChunk]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._by_channel)

    @property
    def num_clients(self) -> int:
        return len(self._clients)

    def find(self, session: Session, request_id: str) -> ServerStream | None:
        """Names are private to a session, so no client can reach another's stream."""
        return self._clients[session].streams.get(request_id)

    def open(self, session: Session, request_id: str) -> ServerStream:
        if self.outbox.is_full:
            raise RequestError(f"{self._full}: try again", retryable=True)
        client = self._clients[session]
        stream = ServerStream(session, request_id, self.outbox.open(client.share))
        client.streams[request_id] = self._by_channel[stream.channel] = stream
        self._listener.load = len(self)
        return stream

    def put(self, stream: ServerStream, chunk: WireChunk) -> None:
        """Number a chunk and queue it for `flush`."""
        chunk.request_id, chunk.seq = stream.request_id, stream.channel.next_seq
        size = _size_of(chunk)
        chunk.ack_soon = stream.channel.put(chunk, size)
        if chunk.finish_reason is not None:
            stream.ended = chunk.ends_stream
        self.streamed_bytes += size
        self._unsent[stream.session].append(chunk)

    def flush(self) -> None:
        """One message a client, however many of its streams have news."""
        if self._unsent:
            unsent, self._unsent = self._unsent, defaultdict(list)
            for session, chunks in unsent.items():
                self._listener.send(session, Chunks(chunks))

    def fail(self, stream: ServerStream, error: BaseException) -> None:
        stream.failed = True
        self.flush()
        self._listener.send(stream.session, failure_from(error, stream.request_id))
        self._close(stream)

    def acknowledge(self, session: Session, ack: Ack) -> None:
        streams = self._clients[session].streams
        for request_id, num_chunks in ack.consumed.items():
            if stream := streams.get(request_id):
                stream.channel.acknowledge(num_chunks)
                if stream.ended and not stream.channel.num_unacknowledged:
                    self._close(stream)

    def welcome(self, session: Session, hello: Hello, info: Info) -> None:
        """Begin a session, or resume it: send what the client lacks, and drop the streams that it no longer lists."""
        client = self._clients.setdefault(session, _Client(self.outbox.new_share()))

        def missing(stream: ServerStream) -> list[WireChunk] | None:
            return stream.channel.chunks_from(hello.received.get(stream.request_id, -1))

        # First, since dropping a request adds a chunk to the watches of it.
        for stream in [each for each in client.streams.values() if missing(each) is None]:
            self._close(stream)
        self._unsent.pop(session, None)
        self._listener.send(
            session, Welcome(info, self._listener.max_message_bytes, client.welcomed, list(client.streams))
        )
        client.welcomed = True
        # One each, so that a link that keeps breaking still makes progress.
        for stream in client.streams.values():
            for chunk in missing(stream) or ():
                self._listener.send(session, Chunks([chunk]))

    def end_session(self, session: Session) -> None:
        for stream in list(self._clients[session].streams.values()):
            self._close(stream)
        del self._clients[session]
        self._unsent.pop(session, None)

    def evict_stalled(self) -> None:
        for channel in self.outbox.evictions():
            self.fail(self._by_channel[channel], ServerError(f"{self._full}, and this stream was stalled longest"))

    def _close(self, stream: ServerStream) -> None:
        if self._by_channel.pop(stream.channel, None) is None:
            return
        del self._clients[stream.session].streams[stream.request_id]
        self._listener.load = len(self)
        if not stream.ended:
            stream.ended = True
            self._on_dropped(stream)
        self.outbox.close(stream.channel)


def _size_of(chunk: WireChunk) -> int:
    size = _CHUNK_BYTES
    if chunk.hidden is not None:
        size += chunk.hidden.nbytes + POSITION_BYTES * len(chunk.positions)
    if chunk.logprobs or chunk.prompt_logprobs:
        size += _LOGPROB_BYTES * sum(len(entry) for entry in (*chunk.logprobs, *chunk.prompt_logprobs) if entry)
    if chunk.prompt_token_ids is not None:
        size += POSITION_BYTES * len(chunk.prompt_token_ids) + sum(map(len, (chunk.metadata or {}).values()))
    if chunk.stage is not None:
        arrays = (*(chunk.named_hidden or {}).values(), *(chunk.data or {}).values())
        size += sum(array.nbytes for array in arrays) + POSITION_BYTES * len(chunk.positions) + len(chunk.text)
        size += len(msgspec.msgpack.encode(chunk.prompt)) if chunk.prompt else 0
    return size

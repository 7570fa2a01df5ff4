"""Ties streams to requests: who submitted each, who watches it, and what happens when either side ends."""

import time
from collections.abc import Sequence
from itertools import count

from omni.backends.interface import Backend
from omni.engine.intake import Accepted
from omni.engine.outlet import Outlet
from omni.errors import ServerError
from omni.transport.messages import Options, Watch, WireChunk
from omni.transport.streams import ServerStream, Streams
from scheduling.output import Output
from scheduling.reader import Reader
from scheduling.request import Request


class Dispatch:
    def __init__(self, backend: Backend, streams: Streams) -> None:
        self.requests: dict[ServerStream, Request] = {}  # the unfinished ones, by their own stream
        self.watches: dict[ServerStream, Watch] = {}
        self.num_generated_tokens = 0
        self._backend = backend
        self._streams = streams
        self._outlets: dict[Reader, Outlet] = {}
        self._numbers = count()  # clients choose their own ids, which may clash

    def start(self, stream: ServerStream, accepted: Accepted) -> None:
        options, info = accepted.options, self._backend.info
        outlets = [Outlet(stream, options.capture, info, accepted)]
        outlets += [
            Outlet(watcher, watch.capture, info, accepted, lossless=watch.lossless, watched_id=stream.request_id)
            for watcher, watch in self.watches.items()
            if watch.topic in (None, options.topic)
        ]
        self._outlets.update({outlet.reader: outlet for outlet in outlets})
        readers = [outlet.reader for outlet in outlets]
        marks = [(steer.positions[0], steer.digest()) for steer in accepted.steers if steer.positions]
        if options.cache_salt is not None:
            marks.append((0, b"salt " + options.cache_salt.encode()))
        self.requests[stream] = request = Request(
            str(next(self._numbers)),
            accepted.prompt.token_ids,
            options,
            readers,
            stop_token_ids=accepted.stop_token_ids,
            text=accepted.text,
            inserts=accepted.prompt.inserts,
            steers=accepted.steers,
            constraint=accepted.constraint,
            depth=_depth(options, readers, info.num_layers),
            marks=marks,
        )
        self._backend.add(request)

    def watch(self, stream: ServerStream, watch: Watch) -> None:
        self.watches[stream] = watch
        self._streams.put(stream, WireChunk("", 0))

    def abort(self, stream: ServerStream) -> None:
        if stream in self.requests:
            self._backend.finish(self.requests[stream], "abort")
        elif stream in self.watches:
            self.drop(stream)
            self._streams.put(stream, WireChunk("", 0, finish_reason="abort"))

    def drop(self, stream: ServerStream) -> None:
        """Stop producing for a stream that no one will read."""
        if request := self.requests.pop(stream, None):
            self._detach(request.readers[0])
            if not request.finished:
                self._backend.finish(request, "error" if stream.failed else "abort")
        elif self.watches.pop(stream, None):
            for reader in [reader for reader, outlet in self._outlets.items() if outlet.stream is stream]:
                self._detach(reader)

    def publish(self, outputs: Sequence[Output]) -> None:
        failed: dict[ServerStream, ServerError] = {}
        for output in outputs:
            outlet = self._outlets.get(output.reader)
            if outlet is None or outlet.stream in failed:
                continue
            is_own = outlet.watched_id is None
            try:
                # A watch outlives a request that ends in an error. An error that ends no request is the watch's own.
                if output.error is not None and (is_own or output.finish_reason is None):
                    raise ServerError(output.error)
                self._streams.put(outlet.stream, outlet.chunk_for(output))
            except ServerError as error:
                # Failed afterwards: it may abort a request, whose end must not overtake the outputs still to go.
                failed[outlet.stream] = error
                continue
            if is_own:
                self.num_generated_tokens += len(output.token_ids)
            if output.finish_reason is not None:
                del self._outlets[output.reader]
                self.requests.pop(outlet.stream, None)
        for stream, cause in failed.items():
            self._streams.fail(stream, cause)
        self._streams.flush()

    def fail_stalled_watches(self, stall_s: float) -> None:
        cutoff = time.monotonic() - stall_s
        for stream, watch in list(self.watches.items()):
            channel, blocked_since = stream.channel, stream.channel.blocked_since
            if blocked_since is not None and blocked_since < cutoff:
                reason = f"this lossless watch held requests back for {stall_s:g} s (--watch-stall-s)"
                self._streams.fail(stream, ServerError(f"{reason}: read faster, or watch with lossless=False"))
            elif not watch.lossless and channel.used > channel.window_bytes + channel.total.limit / 8:
                # Each request's tokens and end are kept for a lossy watch, and must not crowd out other streams.
                reason = "this lossy watch fell so far behind that its unread tokens passed an eighth of the buffer"
                self._streams.fail(stream, ServerError(f"{reason} (--max-buffered-mb)"))

    def _detach(self, reader: Reader) -> None:
        self._outlets.pop(reader, None)
        reader.close()


def _depth(options: Options, readers: Sequence[Reader], num_layers: int) -> int | None:
    """The deepest layer that anyone reads, for a request that predicts nothing and so can skip the rest."""
    deepest = max((int(layer) for reader in readers for layer in reader.layers), default=num_layers)
    predicts = options.max_tokens or options.prompt_logprobs is not None
    return None if predicts or deepest >= num_layers else deepest

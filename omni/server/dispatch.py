"""Ties streams to requests: who submitted each, who watches it, and what happens when either side ends."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from hashlib import blake2b
from itertools import count
from typing import Any, cast

import msgspec

from omni.backends.interface import Backend
from omni.chat.parts import ReplyParts
from omni.config import ServerConfig
from omni.errors import RequestError, ServerError, StateOverflowError, UnavailableError
from omni.program.computation import NO_TOKEN, Computation
from omni.program.readout import Readout, deepest_layer
from omni.server.feeding import feed
from omni.server.intake import Accepted, Intake, PendingRequest
from omni.server.monitoring import AuditLog, Monitor, Probes, Screening
from omni.transport.info import Info
from omni.transport.messages import (
    Call,
    GetStats,
    GetWeight,
    Load,
    Pause,
    PauseMode,
    Resume,
    Stats,
    Submit,
    Unload,
    UpdateWeights,
    Watch,
)
from omni.transport.server import ProtocolServer
from omni.transport.streams import ServerStream
from scheduling.capture import ENDLESS, Capture
from scheduling.delivery.chunks import ChunkBatch, Details
from scheduling.delivery.reader import Reader
from scheduling.request import RequestState
from scheduling.splitter import StepOutput

logger = logging.getLogger(__name__)


class Dispatcher:
    """A model's `Handler` of the protocol."""

    def __init__(
        self,
        config: ServerConfig,
        server: ProtocolServer,
        backend: Backend,
        intake: Intake,
        probes: Probes,
        audit_log: AuditLog,
    ) -> None:
        self._monitors = probes.monitors(backend.info)
        for monitor in self._monitors:
            backend.hold([matrix for formula in monitor.readout.formulas for matrix in formula.matrices])
        self._audit_log = audit_log
        self.watches: dict[ServerStream, tuple[Watch, Readout]] = {}
        self._config = config
        self._server = server
        self._streams = server.streams
        self._backend = backend
        self._intake = intake
        self._in_intake: dict[ServerStream, PendingRequest] = {}
        self._requests: dict[ServerStream, RequestState] = {}  # the unfinished ones, by their own stream
        self._numbers = count()  # clients choose their own ids, which may clash
        self.pause_mode: PauseMode | None = None
        self._unanswered_pauses: dict[Future[None], PauseMode] = {}
        self._note_loaded()

    @property
    def info(self) -> Info:
        return self._backend.info

    def prepare(self, message: Submit | Watch) -> Future[Any] | None:
        if isinstance(message, Submit):
            return self._intake.accept(message)
        return self._intake.accept_watch(message) if self._config.allow_watch else None

    def open(self, stream: ServerStream, message: Submit | Watch, prepared: Any) -> None:
        if isinstance(message, Watch):
            if not self._config.allow_watch:
                raise RequestError("this server doesn't allow watching: launch it with --allow-watch")
            prepared.add_done_callback(
                lambda _: self._server.post(partial(self._start_watch, stream, message, prepared))
            )
            return
        if self.pause_mode not in (None, "keep"):
            raise UnavailableError("the server is paused, and takes no request until it is told to resume")
        limit, num_waiting = self._config.max_waiting_requests, self._backend.num_waiting + len(self._in_intake)
        if num_waiting >= limit and self._server.ledger.quotas.has_its_part(stream.caller, limit):
            raise RequestError(f"{limit} requests are waiting (--max-waiting-requests): try again", retryable=True)
        self._in_intake[stream] = prepared
        self._start(stream)
        if stream in self._in_intake:
            prepared.add_done_callback(lambda _: self._server.post(partial(self._start, stream)))

    def abort(self, stream: ServerStream) -> None:
        if stream in self._in_intake:
            self._in_intake[stream].is_aborted = True
            self._start(stream)
        elif stream in self._requests:
            self._backend.finish(self._requests[stream], "abort")
        elif not stream.ended:  # a watch, which may still be in intake
            self.drop(stream)
            self._streams.put([stream], ChunkBatch.of_one({"finish_reason": "abort"}))

    def drop(self, stream: ServerStream) -> None:
        if pending := self._in_intake.pop(stream, None):
            pending.cancel()
        elif request := self._requests.pop(stream, None):
            self._backend.table.close_reader(request, request.readers[0])
            self._backend.finish(request, "error" if stream.failed else "abort")
        elif self.watches.pop(stream, None):
            self._note_watches()
            for request in self._requests.values():
                for reader in request.readers:
                    if reader.channel is stream:
                        self._backend.table.close_reader(request, reader)

    def answer(self, call: Call) -> Future[Any]:
        if not isinstance(call, GetStats | GetWeight | UpdateWeights | Load | Unload | Pause | Resume):
            return self._intake.answer(call)
        reply: Future[Any] = Future()

        def between_steps(work: Callable[[], Any]) -> None:
            try:
                reply.set_result(work())
            except Exception as error:
                reply.set_exception(error)

        if isinstance(call, GetStats):
            self._server.post(partial(between_steps, self.stats))
        elif isinstance(call, Pause | Resume):
            self._server.post(partial(self._set_pause, call, reply))
        else:
            self._intake.answer(call).add_done_callback(
                lambda staged: self._server.post(partial(between_steps, partial(self._commit, staged)))
            )
        return reply

    def stats(self) -> Stats:
        stats, outbox = self._backend.stats(), self._streams.outbox
        return msgspec.structs.replace(
            stats,
            waiting=stats.waiting + len(self._in_intake),
            buffered_bytes=outbox.total.used,
            clients=self._streams.num_clients,
            watchers=len(self.watches),
            paused=int(self.pause_mode is not None),
            streamed_bytes=outbox.num_bytes_put,
        )

    def publish(self, output: StepOutput) -> None:
        streams = cast(list[ServerStream], [reader.channel for reader in output.readers])
        self._streams.put(streams, output.chunks)
        for index in output.chunks.details:
            if streams[index].ended:
                self._requests.pop(streams[index], None)
        # Failed afterwards: that may abort a request, whose end must not overtake its other chunks.
        for reader, error in output.errors:
            kind = StateOverflowError if isinstance(error, OverflowError) else ServerError
            self._streams.fail(cast(ServerStream, reader.channel), kind(str(error)))
        self._streams.flush()

    def answer_pauses(self) -> None:
        """Those that have taken hold."""
        for reply, mode in list(self._unanswered_pauses.items()):
            if mode == "keep" or not (self._requests or self._in_intake):
                del self._unanswered_pauses[reply]
                reply.set_result(None)

    def resume(self) -> None:
        self.pause_mode = None
        while self._unanswered_pauses:
            self._unanswered_pauses.popitem()[0].set_exception(ServerError("the server resumed before it had paused"))
        for stream in list(self._in_intake):
            self._start(stream)

    def fail_stalled_watches(self) -> None:
        stall_s = self._config.watch_stall_s
        for stream, (watch, _) in list(self.watches.items()):
            if stream.blocked_since is not None and stream.blocked_since < time.monotonic() - stall_s:
                reason = f"this lossless watch held requests back for {stall_s:g} s (--watch-stall-s)"
                self._streams.fail(stream, ServerError(f"{reason}: read faster, or watch with lossless=False"))
            elif not watch.lossless and stream.window.used > stream.window.limit + stream.total.limit / 8:
                # Each request's tokens and end are kept for a lossy watch, and must not crowd out other streams.
                reason = "this lossy watch fell so far behind that its unread tokens passed an eighth of the buffer"
                self._streams.fail(stream, ServerError(f"{reason} (--max-buffered-mb)"))

    def _set_pause(self, call: Pause | Resume, reply: Future[None]) -> None:
        try:
            self._intake.calls.check_may_load()
        except RequestError as refusal:
            return reply.set_exception(refusal)
        logger.info("resumed" if isinstance(call, Resume) else f"paused, with the mode {call.mode}")
        if isinstance(call, Resume):
            self.resume()
            return reply.set_result(None)
        self.pause_mode = call.mode
        self._unanswered_pauses[reply] = call.mode
        for stream in [*self._in_intake, *self._requests]:
            (self.abort if call.mode == "abort" else self._start)(stream)
        return None

    def _commit(self, staged: Future[Callable[[], Any] | None]) -> Any:
        """Finish a change to the server. Every client hears of it before the one that asked gets its reply."""
        before = self.info
        reply = None if (commit := staged.result()) is None else commit()
        self._note_loaded()
        if self.info != before:
            self._server.listener.announce(self.info)
        return reply

    def _note_loaded(self) -> None:
        loaded = self._intake.loaded
        self._backend.info = msgspec.structs.replace(
            self.info, adapter_ids=loaded.adapter_ids(), programs=loaded.programs(), loaded_at_launch=loaded.at_launch
        )

    def _start_watch(self, stream: ServerStream, watch: Watch, checked: Future[Readout]) -> None:
        if stream.ended or checked.cancelled():
            return
        if error := checked.exception():
            self._streams.fail(stream, error)
        else:
            self.watches[stream] = watch, checked.result()
            self._note_watches()
            self._streams.put([stream], ChunkBatch.of_one({}))

    def _start(self, stream: ServerStream) -> None:
        """Once intake is done with it. A pause holds it back, so that it begins on the weights that follow."""
        pending = self._in_intake.get(stream)
        if pending is None or not pending.done():
            return
        if self.pause_mode == "keep" and not (pending.is_aborted or pending.exception()):
            return
        del self._in_intake[stream]
        if error := pending.exception():
            self._streams.fail(stream, error)
            return
        accepted, name = pending.result(), str(next(self._numbers))
        origin, options = accepted.positions.origin, accepted.options
        prompt = [NO_TOKEN] * origin + accepted.prompt.token_ids
        parts = ReplyParts(accepted.expected, len(prompt))
        readers, monitors = self._readers_for(stream, accepted, parts), self._monitor_readers(stream, accepted, parts)
        readers |= {reader: monitor.readout for reader, monitor in monitors.items()}
        predicts = options.max_tokens or options.prompt_logprobs is not None
        computation = Computation(
            name,
            prompt,
            options,
            input_rows=accepted.prompt.input_rows,
            source=accepted.prompt.source,
            second_text=accepted.prompt.second_text,
            edits=accepted.edits,
            readouts={reader.format.key: readout for reader, readout in readers.items()},
            adapter=accepted.adapter,
            constraint=accepted.constraint,
            bans=accepted.bans,
            rules=accepted.prompt.rules,
            utterance=accepted.prompt.utterance,
            last_layer=None if predicts else deepest_layer(readers.values(), self.info.num_layers),
            gradient=accepted.gradient,
        )
        self._requests[stream] = request = RequestState(
            name,
            prompt,
            options.max_tokens,
            list(readers),
            tenant=stream.caller.tenant,
            priority=options.priority,
            on_admitted=stream.usage.note_admitted,
            stop_token_ids=accepted.stop_token_ids,
            check_token=None if accepted.bans is None else accepted.bans.check,
            text=accepted.text,
            text_reader=accepted.text_reader,
            scores_prompt=options.prompt_logprobs is not None,
            runs=computation.runs,
            origin=origin,
            num_fed=ENDLESS if stream.inputs is None else 0,
            extra_keys=accepted.extra_keys,
            weights_version=self.info.weights_version,
        )
        parts.token_ids = request.token_ids
        if monitors:  # a flag is logged as it is found, so that no client knows of a stop that the log doesn't
            about = {"request_id": stream.request_id, "topic": options.topic, "metadata": options.metadata}
            about |= {"key": stream.caller.name} if stream.caller.name else {}
            log = partial(self._audit_log.write, token_ids=request.token_ids, origin=origin, request=about)
            request.gate = Screening(monitors, range(origin, len(prompt)), log, causal=self.info.generates)
        self._backend.add(request, computation)
        if pending.is_aborted:
            self.abort(stream)
        elif stream.inputs is not None:
            stream.inputs.on_arrival = partial(feed, self._backend, request, computation, stream.inputs)
            stream.inputs.on_arrival()

    def _readers_for(self, stream: ServerStream, accepted: Accepted, parts: ReplyParts) -> dict[Reader, Readout]:
        """The request's own, and then its watchers'."""
        prompt, options = accepted.prompt, accepted.options
        opening: Details = {"prompt_token_ids": prompt.token_ids, "metadata": options.metadata}
        if prompt.source is not None:
            opening["encoder_token_ids"] = prompt.source.token_ids
        if prompt.media:
            opening |= {"media": list(prompt.media), "media_grids": prompt.media_grids}
        if self.info.weights_version:
            opening["weights_version"] = self.info.weights_version
        if self.info.weights_id:
            opening["weights_id"] = _with_adapter(self.info.weights_id, accepted.adapter)
        include_last = options.capture is not None and options.capture.include_last
        own: dict[str, Any] = {"include_last": include_last, "opening": opening}
        if (query := accepted.gradient) is None:
            readers = {_reader(stream, options.capture, accepted.readout, accepted, parts, **own): accepted.readout}
        else:  # its rows come later, with their gradients
            readers, query.keeps = {Reader(stream, query.format, **own): Readout()}, parts.filter(options.capture)
        for watcher, (watch, readout) in list(self.watches.items()):
            if watch.topic not in (None, options.topic) or not watcher.caller.sees_requests_of(stream.caller):
                continue
            if _wants_turns(watch) and accepted.positions.assistant is None:
                reason = f"the assistant's turns of request {stream.request_id!r} are unknown"
                self._streams.fail(watcher, ServerError(f"{reason}: it has too many, or began before this watch did"))
                continue
            about = {"lossless": watch.lossless, "opening": opening, "watched_id": stream.request_id}
            readers[_reader(watcher, watch.capture, readout, accepted, parts, **about)] = readout
        return readers

    def _monitor_readers(self, stream: ServerStream, accepted: Accepted, parts: ReplyParts) -> dict[Reader, Monitor]:
        readers, reply_start = {}, accepted.positions.origin + accepted.positions.prompt_length
        for monitor in self._monitors:
            reader = _reader(stream, monitor.capture, monitor.readout, accepted, parts, feeds_gate=True)
            reader.include_last = bool(reader.positions) and reader.positions[-1] >= reply_start
            readers[reader] = monitor
        return readers

    def _note_watches(self) -> None:
        self._intake.watches_want_turns = any(_wants_turns(watch) for watch, _ in self.watches.values())


def _reader(
    stream: ServerStream,
    capture: Capture | None,
    readout: Readout,
    accepted: Accepted,
    parts: ReplyParts,
    **options: Any,
) -> Reader:
    if capture is None:
        return readout.reader(stream, (), **options)
    half = accepted.positions.of(readout.sites)
    return readout.reader(stream, half.select(capture.positions), parts.filter(capture), half.origin, **options)


def _with_adapter(weights_id: str, adapter: Any) -> str:
    return weights_id if adapter is None else blake2b(weights_id.encode() + adapter.digest, digest_size=16).hexdigest()


def _wants_turns(watch: Watch) -> bool:
    return watch.capture is not None and watch.capture.positions == "assistant"

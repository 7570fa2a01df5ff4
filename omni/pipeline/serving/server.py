"""A pipeline's own server: it starts the stages' processes, and hands each request to the stages that want it."""

import asyncio
import logging
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from omni.client.base import total_stats
from omni.client.chunks import Chunk
from omni.client.live import AsyncLiveStream
from omni.client.stream import AsyncStream
from omni.config import PRIVATE, ServerConfig
from omni.errors import LaunchError, OmniError, RequestError, ServerError, reraising
from omni.pipeline.config import read_stages
from omni.pipeline.serving.graph import Graph, Place
from omni.pipeline.serving.handler import AsyncHandler, ChunkWriter
from omni.pipeline.serving.sources import StageClient, blamed_on
from omni.pipeline.stage import ORDINARY_ENDS, RequestOptions, overall_end
from omni.runtime.process import Child
from omni.tokenizer.chat_limits import ChatLimits
from omni.transport.messages import Call, Control, GetStats, Load, Route, Stats, Submit, Unload, UpdateWeights, Watch
from omni.transport.server import Lifetime
from omni.transport.telemetry import trace_headers

logger = logging.getLogger(__name__)


class _RequestState:
    """One request, with a stream from each stage. Those of the last stages carry chunks; the others, only an end."""

    def __init__(
        self,
        request_id: str,
        options: RequestOptions,
        writer: ChunkWriter,
        streams: Mapping[str, AsyncStream],
        places: Mapping[str, Place],
        graph: Graph,
    ) -> None:
        self.writer = writer
        self.streams = streams
        self._request_id = request_id
        self._options = options
        self._graph = graph
        self._last = [stage for stage, place in places.items() if not place.readers]
        self._has_several_models = len(graph.models_that_reply(places)) > 1
        self._ends: dict[str, str] = {}
        self._own_reason: str | None = None
        self._latest = Chunk()
        self._transcripts: list[str] = []  # from a stage's end, for the next chunk that goes out
        self._closing: Chunk | None = None  # held back until every stage is known to have ended well

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            forwarding = tasks.create_task(self._forward_input())
            await asyncio.wait([tasks.create_task(self._follow(stage)) for stage in self.streams])
            forwarding.cancel()
        if self.writer.ended:
            return
        latest = self._latest
        hidden, gradients = (
            {layer: rows[:0] for layer, rows in arrays.items()} for arrays in (latest.hidden, latest.gradients)
        )
        closing = self._closing or Chunk(hidden=hidden, gradients=gradients, stage=latest.stage or self._last[0])
        self._put(closing, self._own_reason or overall_end(self._ends[stage] for stage in self._last))

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()

    async def _forward_input(self) -> None:
        if self.writer.live_input is not None:
            roots = [stream for stream in self.streams.values() if isinstance(stream, AsyncLiveStream)]
            async for chunk in self.writer.live_input:
                for root in roots:
                    await root.send(chunk)

    async def _follow(self, stage: str) -> None:
        try:
            async for chunk in self.streams[stage]:
                if chunk.finish_reason is not None:
                    self._note_end(stage, chunk.finish_reason)
                if chunk.stage is None:
                    self._transcripts = chunk.transcripts or self._transcripts
                    continue
                if all(each in self._ends for each in self._last):
                    self._closing = chunk
                else:
                    self._put(chunk, None)
                    await self.writer.credited()
        except OmniError as error:
            # A client that has chunks can't start again.
            self.writer.fail(blamed_on(stage, self._fit_to_show(stage, error), may_retry=not self.writer.has_sent))

    def _fit_to_show(self, stage: str, error: OmniError) -> OmniError:
        """A failure may quote output, as a guide's does, and it doesn't pass through the stage's guards."""
        if type(error) is not ServerError or not self._graph.is_guarded(stage):
            return error
        logger.warning("request %r failed in stage %r: %s", self._request_id, stage, error)
        return ServerError("it failed, and only the server's log says why, since a guard checks this stage's output")

    def _note_end(self, stage: str, reason: str) -> None:
        self._ends[stage] = reason
        if reason not in ORDINARY_ENDS and self._own_reason is None:
            self._own_reason = reason
            logger.info("request %r was ended by stage %r: %r", self._request_id, stage, reason)
            for other, stream in self.streams.items():
                if other not in self._graph.below[stage]:  # those below still finish what it let through
                    stream.abort()

    def _put(self, chunk: Chunk, finish_reason: str | None) -> None:
        sent = replace(self._graph.guards.only_asked(self._options, chunk), finish_reason=finish_reason)
        if self._has_several_models:  # no one id names their reply
            sent.weights_id = None
        if not self.writer.has_sent:
            sent.prompt_token_ids = sent.prompt_token_ids or []
            sent.metadata = sent.metadata or self._options.metadata
        if self._transcripts:
            sent.transcripts, self._transcripts = self._transcripts, []
        self._latest = chunk
        self.writer.put(sent)


class _Dispatcher(AsyncHandler):
    def __init__(self, config: ServerConfig, loop: asyncio.AbstractEventLoop, graph: Graph) -> None:
        super().__init__(config, "pipeline", loop)
        self._config = config
        self._graph = graph
        self._addresses: Mapping[str, str] = {}
        self._clients: dict[str, StageClient] = {}
        self._model_stages: list[str] = []  # or the first stage, if none has a model
        self._requests: set[_RequestState] = set()
        self._dead: dict[str, ServerError] = {}
        self._keys = map(str, count())  # clients choose their own ids, which may clash

    async def connect(self, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses
        self._clients = {stage: StageClient(address) for stage, address in addresses.items()}
        infos = {stage: await client.info() for stage, client in self._clients.items()}
        self._model_stages = [stage for stage, info in infos.items() if info.model] or list(infos)[:1]
        info = infos[self._model_stages[0]]
        name = self._config.served_model_name or info.model or "pipeline"
        self.info = msgspec.structs.replace(info, model=name, stages=self._graph.roles)

    async def disconnect(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    def stage_died(self, stage: str) -> None:
        """Requests that don't need the stage are still served."""
        if stage not in self._dead:
            self._dead[stage] = error = ServerError(f"stage {stage!r}: its process died; restart the pipeline")
            logger.error("%s", error)
            for request in [request for request in self._requests if stage in request.streams]:
                request.writer.fail(error)

    def start(self, message: Submit | Watch, writer: ChunkWriter) -> None:
        if isinstance(message, Watch):
            raise RequestError("a pipeline can't be watched: set `zmq` and `allow_watch` on a Generate, and watch that")
        limit = self._config.max_waiting_requests
        if len(self._requests) >= limit and self.server.ledger.quotas.has_its_part(message.caller, limit):
            raise RequestError(f"{limit} requests are under way (--max-waiting-requests): try again", retryable=True)
        if isinstance(chat := message.prompt, list) and chat and isinstance(chat[0], dict):
            # Stages walk a chat on their event loops. Its text costs them nothing, and is for the model to judge.
            ChatLimits.for_model(self.info.max_model_len, sys.maxsize).check(chat)
        options = RequestOptions.of(message.options, message.given)
        places = self._graph.places(message.request_id, message.prompt, options, is_live=message.is_live)
        for stage in places.keys() & self._dead.keys():
            raise ServerError(str(self._dead[stage]))
        key, streams = next(self._keys), {}
        message.caller = message.caller.past_the_edge(options.priority or message.caller.priority)
        message.trace = trace_headers() or message.trace
        for stage, place in places.items():
            sources = {source: self._addresses[source] for source in place.sources}
            route = Route(message.request_id, sources, place.readers, place.skipped)
            client = self._clients[stage]
            submit = client.feed if message.is_live and not sources else client.follow
            streams[stage] = submit(msgspec.structs.replace(message, request_id=key, route=route))
        request = _RequestState(message.request_id, options, writer, streams, places, self._graph)
        self._requests.add(request)
        task = self.spawn(request.run())
        task.add_done_callback(lambda _: self._forget(request))
        writer.on_left = task.cancel

    async def reply_to(self, call: Call) -> Any:
        if isinstance(call, UpdateWeights | Control):
            subject = "update_weights changes" if isinstance(call, UpdateWeights) else "a pause or a reset applies to"
            raise RequestError(f"{subject} one model: give its stage an `address`, and connect to that")
        if isinstance(call, Load | Unload):
            self._graph.guards.check_load(call.name)
            await asyncio.gather(*(self._ask(stage, call) for stage in self._model_stages))
            return self.note_loaded(await self._clients[self._model_stages[0]].info())
        if not isinstance(call, GetStats):
            return await self._ask(self._model_stages[0], call)
        parts = await asyncio.gather(*(self._ask(stage, call) for stage in self._clients))
        total: Stats = total_stats(parts)
        return msgspec.structs.replace(
            total,
            running=max(part["running"] for part in parts),  # one request runs in several stages
            buffered_bytes=total.buffered_bytes + self.streams.outbox.total.used,
            clients=self.streams.num_clients,
            streamed_bytes=self.streams.outbox.num_bytes_put,
        )

    async def _ask(self, stage: str, call: Call) -> Any:
        if stage in self._dead:
            raise ServerError(str(self._dead[stage]))
        try:
            return await self._clients[stage].ask(msgspec.structs.replace(call, request_id=next(self._keys)))
        except OmniError as error:
            raise blamed_on(stage, error) from None

    def _forget(self, request: _RequestState) -> None:
        self._requests.remove(request)
        request.close()
        request.writer.fail(ServerError("the pipeline dropped this request"))  # unless it has ended


class PipelineServer(Lifetime):
    """Create it on the main thread. It binds before any stage loads, so that a taken port fails at once."""

    def __init__(self, config: ServerConfig, stages: list[dict[str, Any]]) -> None:
        entries = read_stages(stages)
        super().__init__(config.drain_s)
        self._children: dict[str, Child] = {}
        limits = {
            "zmq": PRIVATE,
            "stream_window_mb": config.stream_window_mb,
            "max_buffered_mb": config.max_buffered_mb,
            "max_message_mb": config.max_message_mb + 1,  # room for the route
            "otlp_traces_endpoint": config.otlp_traces_endpoint,
        }
        for_own_servers = {"api_key": config.api_key, "api_keys": config.api_keys}
        with self._starting():
            self._runner = self._resources.enter_context(asyncio.Runner())
            self._resources.callback(self._stop_stages)
            self._dispatcher = _Dispatcher(config, self._runner.get_loop(), Graph(entries))
            self._resources.callback(lambda: self._runner.run(self._dispatcher.disconnect()))
            self._listen(self._dispatcher.server)
            for entry in entries:
                settings = {"stage": entry, "server": limits, "for_own_servers": for_own_servers}
                self._children[entry.name] = Child("omni.pipeline.serving.stage_server", settings)
            self._runner.run(self._dispatcher.connect({name: self._wait_ready(name) for name in self._children}))
        self.info = self._dispatcher.info

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Serve until drained."""

        def tick() -> bool:
            for name, child in self._children.items():
                if not child.is_alive():
                    self._dispatcher.stage_died(name)
            on_tick()
            return not self._is_drained(len(self._dispatcher.streams))

        self._runner.run(self._dispatcher.serve(tick))

    def _wait_ready(self, name: str) -> str:
        with reraising(LaunchError, LaunchError, f"stage {name!r}"):
            return self._children[name].wait_ready()

    def _stop_stages(self) -> None:
        with ThreadPoolExecutor(len(self._children) or 1) as pool:
            list(pool.map(Child.stop, self._children.values()))

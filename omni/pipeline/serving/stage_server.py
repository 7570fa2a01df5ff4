"""A stage's process: a private server to the stages that read it, and a client of those that it reads."""

import asyncio
import contextlib
import functools
import gc
import logging
import math
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import msgspec
from cachetools import TTLCache

from omni.client.chunks import Chunk, batch_of, chunk_from
from omni.config import ServerConfig
from omni.errors import LaunchError, OmniError, RequestError, ServerError, reraising
from omni.pipeline.config import StageConfig, import_stage
from omni.pipeline.serving.handler import CLIENT, AsyncHandler, ChunkWriter
from omni.pipeline.serving.sources import Source, StageClient, StageInputs
from omni.pipeline.stage import Request, RequestOptions, Stage, overall_end
from omni.runtime.process import run_child
from omni.runtime.scopes import setting
from omni.runtime.tuning import keep_freed_memory, limit_spinning
from omni.transport import framing, messages
from omni.transport.caller import current_caller
from omni.transport.info import Info
from omni.transport.messages import Call, Delivery, Route, Submit, Watch
from omni.transport.usage import Usage

logger = logging.getLogger("omni.pipeline")

_LATE_READER_SECONDS = 60.0
_PASSED_ON = ("stream_window_mb", "otlp_traces_endpoint")  # to a server that the stage starts
_NO_MODEL = Info(
    model="",
    backend="pipeline",
    num_layers=0,
    hidden_size=0,
    vocab_size=0,
    max_model_len=0,
    max_num_seqs=ServerConfig().max_num_seqs,
    kv_cache_tokens=0,
    dtype="float32",
    device="cpu",
)


class _StageRun:
    """One request in one stage: `process` runs once, and every reader gets each chunk.

    Readers and the pipeline's server each connect for themselves, so they come in any order.
    """

    def __init__(self) -> None:
        self.readers: list[ChunkWriter] = []
        self.num_expected: int | None = None  # known once the pipeline has come
        self.task: asyncio.Task[None] | None = None
        self._complete = asyncio.Event()
        self._cancelled = False

    @property
    def is_unread(self) -> bool:
        return len(self.readers) >= (self.num_expected or 0) and all(reader.ended for reader in self.readers)

    def add_reader(self, reader: ChunkWriter) -> None:
        self.readers.append(reader)
        self._count_readers()

    def expect(self, num_readers: int) -> None:
        self.num_expected = num_readers
        self._count_readers()

    def cancel(self) -> None:
        """Only once, so that the stage's own clean-up isn't interrupted."""
        if self.task is not None and not self._cancelled:
            self._cancelled = True
            self.task.cancel()

    async def drive(self, stage: Stage, request: Request, inputs: StageInputs, pipeline: ChunkWriter) -> None:
        """A failure goes to the pipeline alone, which tells the client and aborts the other stages."""
        try:
            last = await self._relay(stage, request, inputs, pipeline.usage)
        except Exception as error:
            if not isinstance(error, OmniError):
                logger.exception("stage %r failed on request %s", stage.name, request.request_id)
            pipeline.fail(error)
        else:
            self._put(last)
            pipeline.put(Chunk(finish_reason=last.finish_reason, transcripts=last.transcripts))

    async def _relay(self, stage: Stage, request: Request, inputs: StageInputs, usage: Usage) -> Chunk:
        """Send all that the stage yields but the chunk that ends it, which is returned."""
        held: Chunk | None = None
        has_sent_calls = False
        outputs = cast(AsyncGenerator[Chunk, None], stage.process(request, inputs))
        try:
            async for chunk in outputs:
                usage.note_output()
                own = _owned(chunk, stage.name)
                has_sent_calls |= bool(own.tool_calls)
                await self._complete.wait()
                if held is not None:
                    await self._send(held)
                    held = None
                if own.finish_reason is not None and own.finish_reason != inputs.ends.get(chunk.stage):
                    return own
                # A source's end that is only passed on isn't this stage's: it may have more to say.
                if own.finish_reason is not None and inputs.exhausted:
                    held = own
                else:
                    await self._send(own)
        except asyncio.CancelledError as cancelled:
            with contextlib.suppress(StopAsyncIteration):
                await outputs.athrow(cancelled)  # the stage may be resting at a `yield`
            raise
        finally:
            await outputs.aclose()
        await self._complete.wait()
        last = held or Chunk()
        if inputs.tool_calls and request.options.tools and not has_sent_calls:  # a stage that knows only text
            last.tool_calls, last.stage = inputs.tool_calls, stage.name
        last.finish_reason = "abort" if self._cancelled else overall_end(inputs.ends.values())
        return last

    async def _send(self, chunk: Chunk) -> None:
        chunk.finish_reason = None
        self._put(chunk)
        await asyncio.sleep(0)  # a stage that never waits must not shut the other requests out
        for reader in self.readers:
            await reader.credited()

    def _put(self, chunk: Chunk) -> None:
        for reader in self.readers:
            reader.put(chunk)

    def _count_readers(self) -> None:
        if len(self.readers) == self.num_expected:
            self._complete.set()


def _owned(chunk: Chunk, stage: str) -> Chunk:
    """A trip through the wire format copies the stage's buffers, and keeps a bad chunk from reaching a reader."""
    if not isinstance(chunk, Chunk):
        raise ServerError(f"process yielded a {type(chunk).__name__}: it must yield Chunk objects")
    with reraising((TypeError, ValueError), ServerError, "process yielded a chunk that can't be sent"):
        sent: Delivery = framing.decode(framing.encode(Delivery([], [], [], batch_of(chunk))), Delivery, share=True)
    return replace(chunk_from(sent.chunks, 0, ""), stage=stage)


class StageDispatcher(AsyncHandler):
    """The pipeline submits a request, and each reader watches it, all under one key."""

    def __init__(self, config: ServerConfig, stage: Stage, info: Info, loaded_names: Sequence[str]) -> None:
        super().__init__(config, f"stage {stage.name}", asyncio.get_running_loop())
        self.info = info
        self._stage, self._loaded_names = stage, loaded_names
        self._runs: dict[str, _StageRun] = {}
        # The keys of runs that ended before all their readers had come.
        self._cut_short: TTLCache[str, None] = TTLCache(math.inf, _LATE_READER_SECONDS)
        self._client_of = functools.cache(StageClient)  # one for each source's address

    def start(self, message: Submit | Watch, writer: ChunkWriter) -> None:
        key = message.request_id
        if key in self._cut_short:
            writer.end("abort")
        elif isinstance(message, Watch):
            self._runs.setdefault(key, _StageRun()).add_reader(writer)
            writer.on_left = lambda: self._reader_left(key)
        elif message.route is None:
            raise RequestError("a stage takes requests only from its pipeline")
        else:
            self._run(message, message.route, writer)

    async def reply_to(self, call: Call) -> Any:
        current_caller.set(call.caller.past_the_edge())
        if isinstance(call, messages.GetStats):
            stats = await self._stage.stats()
            return msgspec.structs.replace(
                stats,
                running=max(stats.running, sum(run.task is not None for run in self._runs.values()) - stats.waiting),
                buffered_bytes=stats.buffered_bytes + self.streams.outbox.total.used,
            )
        if (model := self._stage.model) is None:
            raise RequestError("this pipeline has no tokenizer or model: that needs a Generate stage")
        match call:
            case messages.Tokenize():
                return await model.tokenize(cast(Any, call.prompt), **RequestOptions.of(call.options))
            case messages.Detokenize():
                return await model.detokenize(call.token_ids, call.skip_special_tokens)
            case messages.TokenBytes():
                return await model.token_bytes(call.token_ids)
            case messages.ListAdapters():
                return await model.adapters()
            case messages.GetWeight():
                return await model.weights(call.name)
            case messages.Load():
                await model.load(call.name, cast(Any, call.features or call.lora or call.program))
            case messages.Unload():
                await model.unload(call.name)
            case _:
                raise RequestError("update_weights changes one model: connect to that model's own server")
        return self.note_loaded(await model.info())

    def _run(self, submit: Submit, route: Route, pipeline: ChunkWriter) -> None:
        key = submit.request_id
        run = self._runs.setdefault(key, _StageRun())
        if not route.readers:
            run.add_reader(pipeline)
        run.expect(len(route.readers) or 1)
        watch = Watch(key, None, lossless=True)
        sources: dict[str, Source] = {name: self._client_of(at).follow(watch) for name, at in route.sources.items()}
        if pipeline.live_input is not None and not sources:
            sources[CLIENT] = pipeline.live_input
        inputs = StageInputs(sources, run.cancel)
        options = RequestOptions.of(submit.options, submit.given)
        place: dict[str, Any] = {"sources": list(route.sources), "readers": route.readers, "skipped": route.skipped}
        request = Request(route.request_id, submit.prompt, options, self._stage.name, **place, is_live=submit.is_live)

        def finish(_: object) -> None:
            inputs.close()
            for writer in (pipeline, *run.readers):
                writer.end("abort")  # unless it has ended
            del self._runs[key]
            if len(run.readers) < len(route.readers):
                self._cut_short[key] = None

        # The task inherits it, for whatever clients the stage uses.
        with setting(current_caller, submit.caller.also_using(self._loaded_names)):
            run.task = self.spawn(run.drive(self._stage, request, inputs, pipeline))
        run.task.add_done_callback(finish)
        pipeline.on_left = run.cancel
        self._reader_left(key)  # as all may have by now

    def _reader_left(self, key: str) -> None:
        if (run := self._runs.get(key)) and run.is_unread:
            if run.task is None:
                # Kept for the pipeline, if it comes: it must learn that these readers came and went.
                self._loop.call_later(_LATE_READER_SECONDS, self._forget_unstarted, key)
            run.cancel()

    def _forget_unstarted(self, key: str) -> None:
        if (run := self._runs.get(key)) and run.task is None and run.is_unread:
            del self._runs[key]


async def _serve(
    entry: StageConfig, config: ServerConfig, for_own_servers: dict[str, Any], ready: Callable[[str], None]
) -> None:
    try:
        stage = import_stage(entry.type)(**entry.options)
        stage.name, stage.stream_window_mb = entry.name, config.stream_window_mb
        stage.server_defaults = for_own_servers | {name: getattr(config, name) for name in _PASSED_ON}
        await stage.start()
        info = _NO_MODEL if stage.model is None else await stage.model.info()
    except OmniError as error:
        raise LaunchError(str(error)) from None
    except Exception as error:
        logger.exception("stage %r can't start", entry.name)
        raise LaunchError(f"{type(error).__name__}: {error}") from None
    dispatcher = StageDispatcher(config, stage, info, entry.loaded_names)
    gc.freeze()
    try:
        ready(dispatcher.server.listener.address)
        await dispatcher.serve()
    finally:
        dispatcher.server.listener.close("the stage shut down")
        await stage.stop()
        gc.unfreeze()  # or native libraries report what is frozen as leaked


def main(settings: dict[str, Any], ready: Callable[[str], None]) -> None:
    entry = msgspec.convert(settings["stage"], StageConfig)
    os.environ.update({name: str(value) for name, value in entry.env.items()})
    limit_spinning()  # the stages take turns on the same cores
    keep_freed_memory()
    asyncio.run(_serve(entry, ServerConfig.from_options(settings["server"]), settings["for_own_servers"], ready))


if __name__ == "__main__":
    run_child(main)

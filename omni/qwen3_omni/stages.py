"""The two stages that follow the thinker. torch is imported only where a stage starts, not in the pipeline's server."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import msgspec
import numpy as np

from omni.config import Count
from omni.errors import LaunchError, RequestError, ServerError, reraising
from omni.pipeline import Chunk, Request, Stage
from omni.pipeline.stage import only_layers
from omni.qwen3_omni.talker_script import Voice
from omni.transport.messages import Stats

SAMPLE_RATE = 24_000  # the checkpoint doesn't state it

_MORE_MEMORY = "lower the thinker's or the talker's kv_cache_tokens, or give this stage another device"


class _Placement(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


class _TalkerOptions(_Placement, frozen=True, kw_only=True):
    max_num_seqs: Count = 256
    max_num_batched_tokens: Count = 512
    kv_cache_tokens: Count = 65_536
    voice: Voice = Voice()


class _VocoderOptions(_Placement, frozen=True, kw_only=True):
    first_piece_frames: Count = 2
    max_piece_frames: Count = 25

    def __post_init__(self) -> None:
        if self.first_piece_frames > self.max_piece_frames:
            raise ValueError(
                f"first_piece_frames is {self.first_piece_frames}: "
                f"it can be at most max_piece_frames, which is {self.max_piece_frames}"
            )


class _SpeechStage(Stage):
    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        cls(**options)  # nothing loads before `start`

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.wants_audio


class Talker(_SpeechStage):
    """Reads the thinker's rows, passes its text on, and adds chunks of `data["codes"]`: `[frames, code groups]`."""

    def __init__(self, **options: Any) -> None:
        self._options = msgspec.convert(options, _TalkerOptions)

    async def start(self) -> None:
        from omni.qwen3_omni.speech_parts import SpeechParts
        from omni.qwen3_omni.talker_engine import TalkerEngine
        from omni.qwen3_omni.talker_script import speaker_code
        from omni.qwen3_omni.talker_worker import TalkerWorker
        from omni.runner.devices import out_of_memory

        options = self._options
        parts = SpeechParts(options.model, options.device, options.dtype)
        self._config = parts.config
        self._layers = [0, parts.config.talker_config.accept_hidden_layer]
        with reraising(RequestError, LaunchError):
            speaker_code(parts.config, options.voice.speaker)
        with out_of_memory("loading the talker", _MORE_MEMORY):
            budgets = options.max_num_seqs, options.max_num_batched_tokens, options.kv_cache_tokens
            self._engine = TalkerEngine(parts, *budgets)
        self._worker = TalkerWorker(self._engine)

    async def stop(self) -> None:
        await self._worker.close()

    async def stats(self) -> Stats:
        return self._engine.stats()

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        voice = self._voice_for(request)
        first = await anext(chunks, None)
        if first is None or first.prompt_token_ids is None:
            raise RequestError("the talker speaks the thinker's reply: run the thinker too")
        if any(each.kind == "video" for each in first.media):
            raise RequestError('the talker can\'t speak about a video: ask for modalities=["text"]')
        utterance = self._engine.prepare(first.prompt_token_ids, first.media_grids, voice)
        num_rows = 0
        with self._worker.speaking(utterance) as speech:
            reading: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            reading.set_result(first)
            talking = asyncio.ensure_future(speech.next_frames())
            pending = {reading, talking}
            try:
                # Neither is asked for more while a `yield` waits for credit, so a slow reader parks the request.
                while pending:
                    done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    if reading in done and (chunk := reading.result()) is None:
                        speech.end_text()
                    elif reading in done:
                        speech.hear(*self._rows_of(chunk, num_rows))
                        num_rows += len(chunk.positions)
                        yield self._for_client(chunk, request)
                        pending.add(reading := asyncio.ensure_future(anext(chunks, None)))
                    if talking in done:
                        codes = np.array(talking.result(), np.int32)
                        yield Chunk(data={"codes": codes.reshape(-1, self._config.talker_config.num_code_groups)})
                        if speech.finish_reason is None:
                            pending.add(talking := asyncio.ensure_future(speech.next_frames()))
            finally:
                reading.cancel()
                talking.cancel()
        if speech.finish_reason == "length":
            yield Chunk(finish_reason="length")

    def _voice_for(self, request: Request) -> Voice:
        shared = {name: request.options[name] for name in ("speaker", "seed") if name in request.options}
        try:
            return msgspec.convert(msgspec.structs.asdict(self._options.voice) | shared | request.stage_options, Voice)
        except msgspec.ValidationError as error:
            raise RequestError(f"bad stage_options: {error}; it takes {', '.join(Voice.__struct_fields__)}") from None

    def _rows_of(self, chunk: Chunk, first_position: int) -> list[np.ndarray]:
        talker, count = self._config.talker_config, len(chunk.positions)
        rows = [chunk.hidden[layer] for layer in self._layers if layer in chunk.hidden]
        in_order = np.array_equal(chunk.positions, range(first_position, first_position + count))
        if not in_order or [each.shape for each in rows] != [(count, talker.thinker_hidden_size)] * 2:
            raise ServerError(
                "this checkpoint's talker reads two whole layers of its own thinker, at every position: "
                f"give the thinker the same model and `capture: {{layers: {self._layers}}}`"
            )
        return rows

    def _for_client(self, chunk: Chunk, request: Request) -> Chunk:
        """The thinker's chunk, less the layers that were captured for the talker alone."""
        capture, num_layers = request.options.capture, self._config.thinker_config.text_config.num_hidden_layers
        asked = capture.layer_names(num_layers) if capture else ()
        return only_layers(chunk, lambda layer: layer in asked or layer not in self._layers)


class Vocoder(_SpeechStage):
    """Turns the talker's codes into `data["audio"]`. Pieces start short, for a quick first sound, and double."""

    role = "speak"
    reads_text = False

    def __init__(self, **options: Any) -> None:
        self._options = msgspec.convert(options, _VocoderOptions)

    async def start(self) -> None:
        from omni.qwen3_omni.speech_parts import SpeechParts
        from omni.qwen3_omni.vocoder import StreamingVocoder
        from omni.runner.devices import out_of_memory

        parts = SpeechParts(self._options.model, self._options.device, self._options.dtype)
        with out_of_memory("loading the vocoder", _MORE_MEMORY):
            self._vocoder = StreamingVocoder(parts)
        self._thread = ThreadPoolExecutor(1, "omni-vocoder")

    async def stop(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        if request.stage_options:
            raise RequestError(f"stage_options has {min(request.stage_options)!r}, and the vocoder takes none")
        carry = self._vocoder.start()

        async def piece_of(codes: np.ndarray) -> Chunk:
            audio = await asyncio.wrap_future(self._thread.submit(self._vocoder.decode, codes, carry))
            return Chunk(data={"audio": audio, "codes": codes}, sample_rate=SAMPLE_RATE)

        waiting, size = None, self._options.first_piece_frames
        async for chunk in chunks:
            if "codes" not in chunk.data:
                yield chunk
                continue
            waiting = chunk.data["codes"] if waiting is None else np.concatenate([waiting, chunk.data["codes"]])
            while len(waiting) >= size:
                codes, waiting = np.split(waiting, [size])
                yield await piece_of(codes)
                size = min(2 * size, self._options.max_piece_frames)
        if waiting is None:
            raise RequestError("the vocoder decodes the talker's codes: run the talker too")
        yield await piece_of(waiting)  # even if empty, so that a silent reply has its `audio` too

"""The two stages that follow the thinker of Qwen3-Omni or Qwen2.5-Omni. torch is imported only where one starts."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from omni.client.live import AsyncLiveStream
from omni.config import Count
from omni.errors import LaunchError, RequestError, ServerError, reraising
from omni.options.speech import QWEN_SAMPLE_RATE
from omni.pipeline import Batcher, Chunk, Request, Stage
from omni.pipeline.own_server import OwnServer, SpeechModelStage, checked_model_options
from omni.pipeline.stage import only_layers

_ROWS_A_MESSAGE = 256
_PROBING = ("capture", "steer", "program")  # what else a request may pass on to the talker's server


class Voice(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Who speaks, and how the talker picks its codes. The defaults are those of transformers' `generate`."""

    speaker: str = "ethan"
    max_frames: Annotated[int, Meta(ge=1)] = 4095
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.9
    top_k: Annotated[int, Meta(ge=0)] = 50
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.05
    seed: int | None = None


_OTHER_DEFAULTS = {"qwen2_5_omni": {"speaker": "Chelsie", "top_k": 40, "top_p": 0.8}}  # by model type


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


class Talker(SpeechModelStage):
    """Sends the thinker's rows to the talker, passes its text on, and adds chunks of `data["codes"]`."""

    def __init__(self, **options: Any) -> None:
        self._voice = options.get("voice", {})
        settings = msgspec.structs.asdict(msgspec.convert(options, _TalkerOptions))
        del settings["voice"]
        self._server = OwnServer(settings | {"talker": True, "state_cache_mb": 0})  # no two requests share a prefix

    async def start(self) -> None:
        from omni.checkpoint import Checkpoint

        speech = (await (await self._server.start(self)).info()).speech
        assert speech is not None
        self._speech, config = speech, Checkpoint.open(self._server.config.model).config
        self._num_thinker_layers = config["thinker_config"]["text_config"]["num_hidden_layers"]
        self._voice = _OTHER_DEFAULTS.get(config["model_type"], {}) | self._voice
        with reraising(ValueError, LaunchError):
            speech.speaker_named(msgspec.convert(self._voice, Voice).speaker)

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.wants_audio

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        options, first = self._options_for(request), await anext(chunks, None)
        if first is None or first.prompt_token_ids is None:
            raise RequestError("the talker speaks the thinker's reply: run the thinker too")
        if any(each.kind == "video" for each in first.media):
            raise RequestError('the talker can\'t speak about a video: ask for modalities=["text"]')
        num_rows, finish_reason, options["media_options"] = 0, None, {"grids": first.media_grids}
        async with self._server.client.open(first.prompt_token_ids, **options) as talk:
            reading: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            reading.set_result(first)
            talking = asyncio.ensure_future(anext(talk))
            pending = {reading, talking}
            try:
                # Neither is asked for more while a `yield` waits for credit, so a slow reader parks the request.
                while pending:
                    done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    if reading in done and (chunk := reading.result()) is None:
                        await talk.end()
                    elif reading in done:
                        await self._send(talk, chunk, num_rows)
                        num_rows += len(chunk.positions)
                        yield self._for_client(chunk, request)
                        pending.add(reading := asyncio.ensure_future(anext(chunks, None)))
                    if talking in done:
                        if len((said := talking.result()).positions):
                            yield Chunk(hidden=said.hidden, positions=said.positions)
                        if said.data:
                            yield Chunk(data=said.data)
                        if said.finish_reason == "abort":
                            raise ServerError("the talker's server aborted this request")
                        if (finish_reason := said.finish_reason) is None:
                            pending.add(talking := asyncio.ensure_future(anext(talk)))
            finally:
                reading.cancel()
                talking.cancel()
        # Even a silent reply has its `codes`. A vocoder may have to add the voice itself.
        last = Chunk(finish_reason="length" if finish_reason == "length" else None)
        last.metadata = {**request.options.metadata, "speaker": options["speaker"]} if request.readers else None
        yield last.with_data(codes=np.empty((0, self._speech.frame_width), np.int32))

    def _options_for(self, request: Request) -> dict[str, Any]:
        if request.options.ref_audio is not None or request.options.ref_text is not None:
            raise RequestError("the talker clones no voice, so it takes no ref_audio or ref_text: choose a `speaker`")
        shared = {name: request.options[name] for name in ("speaker", "seed") if name in request.options}
        asked = request.stage_options
        probing = checked_model_options({name: asked.pop(name) for name in _PROBING if name in asked})
        if probing.get("capture") is not None and request.options.capture is not None:
            raise RequestError("a result has one set of positions, so capture the thinker or the talker, and not both")
        known = ", ".join([*Voice.__struct_fields__, *_PROBING])
        with reraising(ValueError, RequestError, f"bad stage_options ({known})"):
            voice = msgspec.structs.asdict(msgspec.convert(self._voice | shared | asked, Voice))
        with reraising(ValueError, RequestError):
            voice["speaker"] = self._speech.speaker_named(voice["speaker"])
        return {"max_tokens": voice.pop("max_frames"), "fit_max_tokens": True} | voice | probing

    async def _send(self, talk: AsyncLiveStream, chunk: Chunk, first_position: int) -> None:
        layers, count = self._speech.thinker_layers, len(chunk.positions)
        rows = {layer: chunk.hidden[layer].astype(np.float32) for layer in layers if layer in chunk.hidden}
        if len(rows) < len(layers) or not np.array_equal(
            chunk.positions, range(first_position, first_position + count)
        ):
            raise ServerError(
                "this checkpoint's talker reads two whole layers of its own thinker, at every position: "
                f"give the thinker the same model and `capture: {{layers: {layers}}}`"
            )
        for start in range(0, count, _ROWS_A_MESSAGE):
            await talk.send(Chunk(hidden={layer: each[start:][:_ROWS_A_MESSAGE] for layer, each in rows.items()}))

    def _for_client(self, chunk: Chunk, request: Request) -> Chunk:
        """The thinker's chunk, less the layers that were captured for the talker alone."""
        capture, own = request.options.capture, self._speech.thinker_layers
        asked = capture.layer_names(self._num_thinker_layers) if capture else ()
        return only_layers(chunk, lambda layer: layer in asked or layer not in own)


class Vocoder(Stage):
    """Turns the talker's codes into `data["audio"]`. Pieces start short, for a quick first sound, and double."""

    role = "speak"
    reads_text = False

    def __init__(self, **options: Any) -> None:
        self._options = msgspec.convert(options, _VocoderOptions)

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        cls(**options)  # nothing loads before `start`

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.wants_audio

    async def start(self) -> None:
        from omni.checkpoint import Checkpoint
        from omni.kernels import kernels_for
        from omni.models.config import checkpoint_dtype
        from omni.models.speech.vocoders import load_vocoder
        from omni.runner import devices

        options = self._options
        checkpoint, device = Checkpoint.open(options.model), devices.choose_device(options.device)
        kernels = kernels_for(device, devices.choose_dtype(options.dtype, device, checkpoint_dtype(checkpoint)))
        with devices.out_of_memory("loading the vocoder", "lower kv_cache_tokens above, or give it another device"):
            self._codec = codec = load_vocoder(checkpoint, kernels)
        codec.first_piece_frames, codec.max_piece_frames = options.first_piece_frames, options.max_piece_frames
        self._batcher = Batcher(codec.decode, codec.max_streams)

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        if request.stage_options:
            raise RequestError(f"stage_options has {min(request.stage_options)!r}, and the vocoder takes none")
        stream, has_codes = self._codec.open(), False
        stream.seed = request.options.get("seed", secrets.randbits(63))

        async def next_piece() -> Chunk:
            piece = await self._batcher.submit(stream)
            assert piece is not None
            return Chunk(data=piece.data, sample_rate=QWEN_SAMPLE_RATE)

        async for chunk in chunks:
            if "codes" not in chunk.data:
                yield chunk
                continue
            stream.speaker, has_codes = (chunk.metadata or {}).get("speaker", stream.speaker), True
            stream.frames += list(chunk.data["codes"])
            while self._codec.num_due(stream):
                yield await next_piece()
        if not has_codes:
            raise RequestError("the vocoder decodes the talker's codes: run the talker too")
        stream.has_ended = True
        yield await next_piece()  # even if empty, so that a silent reply has its `audio` too

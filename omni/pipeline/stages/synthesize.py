"""The stage that reads text aloud with a model that speaks."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from omni.client.chunks import Chunk
from omni.client.media import with_reference_bytes
from omni.errors import LaunchError, RequestError, reraising
from omni.pipeline.own_server import (
    SETTINGS,
    OwnServer,
    SpeechModelStage,
    check_names,
    check_types,
    checked_stage_options,
)
from omni.pipeline.recital import Recital
from omni.pipeline.stage import Request
from omni.pipeline.stages.aloud import read_aloud
from omni.transport.messages import VOICE_OPTIONS

_DEFAULTS = (*VOICE_OPTIONS, "temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "steer", "program")
_ASKED = (*_DEFAULTS, "lora", "capture")
_SHARED = (*VOICE_OPTIONS, "seed", "cache_salt", "topic", "metadata")  # of the whole request's options


class Synthesize(SpeechModelStage):
    """Speaks its sources' text clause by clause, as it comes, with a model such as CSM or Pocket TTS.

    It takes a server's settings, and defaults for the options that choose a voice, sample it and steer it.
    """

    role = "speak"

    def __init__(self, model: str, **options: Any) -> None:
        check_names(options, _DEFAULTS)
        self._server = OwnServer({"model": model} | {name: options[name] for name in options.keys() & SETTINGS})
        self._defaults: Mapping[str, Any] = {name: options[name] for name in options.keys() & _DEFAULTS}
        check_types(self._defaults)

    @classmethod
    def wants(cls, request: Request) -> bool:
        return request.wants_audio

    async def start(self) -> None:
        with reraising(RequestError, LaunchError):
            self._defaults = with_reference_bytes(self._defaults, read_files=True)
            client = await self._server.start(self)
            if (speech := (await client.info()).speech) is None or speech.thinker_layers:
                raise LaunchError(f"model {self._server.config.model!r} speaks no text: use one such as sesame/csm-1b")
            if self._defaults.keys() & VOICE_OPTIONS:  # so that a bad voice fails the launch, and a good one is cached
                await client.generate("Ready.", **{**self._defaults, "max_tokens": 0})
        self._speech = speech

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        asked = {name: request.options[name] for name in request.options.keys() & _SHARED}
        asked |= checked_stage_options(request, _ASKED)
        replaced = VOICE_OPTIONS if asked.keys() & VOICE_OPTIONS else ()  # a voice is chosen as a whole
        options = {name: value for name, value in self._defaults.items() if name not in replaced} | asked
        async for chunk in read_aloud(request, chunks, Recital(self._server.client, self._speech, options).say):
            yield chunk

"""The stage that runs a language model."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
import numpy as np

from omni.client.async_client import AsyncClient
from omni.client.base import as_capture
from omni.client.chunks import Chunk
from omni.errors import LaunchError, RequestError
from omni.pipeline.own_server import (
    SETTINGS,
    OwnServer,
    check_names,
    check_types,
    checked_capture,
    checked_stage_options,
)
from omni.pipeline.stage import Ending, Request, Stage, await_prompt
from omni.program.program import Program
from omni.transport.messages import CHAT_OPTIONS, PIPELINE_OPTIONS, VOICE_OPTIONS, Options, Prompt
from scheduling.capture import Capture

_NOT_FOR_A_MODEL = (*PIPELINE_OPTIONS, *VOICE_OPTIONS, "modalities")
_DEFAULTS = [name for name in Options.__struct_fields__ if name not in _NOT_FOR_A_MODEL]


class Generate(Stage):
    """A stage that runs a language model on the prompt, and yields its chunks.

    It takes a server's settings, or the `address` of a running one, and defaults for any of a request's options.
    """

    role = "generate"
    model: AsyncClient

    def __init__(
        self, address: str | list[str] | None = None, keys: str | None = None, system: str | None = None, **options: Any
    ) -> None:
        """`system` opens each chat that has no system message."""
        check_names(options, ["address", "keys", "system", *_DEFAULTS])
        # `lora` is both: adapters to load, as a list or a map, and the name of the one that requests use.
        is_setting = {
            name: name in SETTINGS and not (name in _DEFAULTS and isinstance(value, str))
            for name, value in options.items()
        }
        settings = {name: value for name, value in options.items() if is_setting[name]}
        if address is not None and (for_launch := settings.keys() - {"api_key"}):
            raise ValueError(f"{min(for_launch)} sets up a new server, so it doesn't go with `address`")
        if address is None and keys is not None:
            raise ValueError("keys needs `address`")
        self._address, self._keys, self._system = address, keys, system
        self._server = OwnServer(settings)
        self._defaults = {name: value for name, value in options.items() if not is_setting[name]}
        self._capture = checked_capture(self._defaults.pop("capture", None))
        check_types(self._defaults)
        if not isinstance(self._defaults.get("program"), Program | str | None):
            raise ValueError("`program` takes a name: save the program, and list its file under `programs`")
        for name, reason in self._server.config.denied().items():
            if options.get(name) is not None and not is_setting[name]:
                raise ValueError(f"its own `{name}` is denied on its server: {reason}")

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        cls(**options)  # nothing loads before `start`

    async def start(self) -> None:
        if self._address is None:
            self.model = await self._server.start(self)
        else:
            self.model = AsyncClient(self._address, keys=self._keys, api_key=self._server.config.api_key)
            self.model.reads_files = False  # the prompts are other people's
        info = (await self.model.info()).with_program(self._defaults.get("program"))
        if info.speech is not None:
            raise LaunchError(f"model {info.model!r} speaks, so its stage's type is omni.pipeline.Synthesize")
        if self._capture is not None:
            info.sites_of(self._capture)

    async def stop(self) -> None:
        await (self._server.stop() if self._address is None else self.model.close())

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        opening = await await_prompt(request, chunks)
        if opening.finish_reason is not None:
            yield opening
            return
        asked = {name: value for name, value in request.options.items() if name not in _NOT_FOR_A_MODEL}
        defaults = self._defaults
        if not _is_chat(opening.prompt):
            defaults = _without_chat_options(defaults)
            if _is_chat(request.prompt):  # they were for the chat, which a stage above has replaced
                if asked.get("tools"):
                    raise RequestError("tools need the chat, which a stage above has made into a text: leave them out")
                asked = _without_chat_options(asked)
        options = defaults | asked | checked_stage_options(request, _DEFAULTS)
        options["capture"] = await self._capture_for(request, as_capture(options.get("capture")))
        async with self.model.stream(self._with_system(opening.prompt), **options) as stream:
            with Ending(chunks, stream.close) as ending:
                async for chunk in stream:
                    yield chunk
                if last := ending.chunk():
                    yield last

    def _with_system(self, prompt: Prompt | None) -> Any:
        first = prompt[0] if prompt else None
        if self._system is None or not isinstance(first, dict) or first.get("role") in ("system", "developer"):
            return prompt
        return [{"role": "system", "content": self._system}, *(prompt or ())]

    async def _capture_for(self, request: Request, asked: Capture | None) -> Capture | None:
        """A request may add layers and gradients to the stage's capture, which is dropped if no reader runs."""
        own = self._capture
        if own is None or (request.skipped and not request.readers):
            return asked
        if asked is None:
            return own
        if own.gradient_of is None:
            own = msgspec.structs.replace(own, gradient_of=asked.gradient_of)
        for name in Capture.__struct_fields__:
            if name != "layers" and not np.array_equal(getattr(own, name), getattr(asked, name)):
                advice = "a request may only add layers and gradient_of"
                raise RequestError(f"capture has another `{name}` than this stage's own: {advice}")
        num_layers = (await self.model.info()).num_layers
        layers = dict.fromkeys(own.layer_names(num_layers) + asked.layer_names(num_layers))
        return msgspec.structs.replace(own, layers=list(layers))


def _is_chat(prompt: Prompt | None) -> bool:
    return bool(prompt and isinstance(prompt[0], dict))


def _without_chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in CHAT_OPTIONS}

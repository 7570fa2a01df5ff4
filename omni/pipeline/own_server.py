"""The model server that a stage starts for itself, and the options that the stage passes on to it."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from omni.client.async_client import AsyncClient
from omni.config import HTTP_SETTINGS, PRIVATE, ServerConfig, server_key
from omni.errors import RequestError, reraising
from omni.pipeline.config import hint
from omni.pipeline.stage import Request, Stage
from omni.runtime.process import Child
from omni.transport import framing
from omni.transport.messages import Stats, Submit
from scheduling.capture import Capture

SETTINGS = [name for name in ServerConfig.__struct_fields__ if name not in HTTP_SETTINGS]


def check_names(options: Mapping[str, Any], own: Collection[str]) -> None:
    """A stage takes its `own` options, and a server's settings."""
    known = [*own, *SETTINGS]
    for name in options:
        if name not in known:
            raise ValueError(f"unknown option {name!r}: {hint(name, known)}")


class OwnServer:
    client: AsyncClient

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Nothing loads before `start`."""
        self.config = ServerConfig.from_options({"zmq": PRIVATE, **settings})

    async def start(self, stage: Stage) -> AsyncClient:
        # Its `zmq` may open a port, which must be no way around the pipeline's keys.
        defaults = {name: value for name, value in stage.server_defaults.items() if not getattr(self.config, name)}
        if self.config.zmq == PRIVATE:
            defaults.pop("api_keys", None)
        config = msgspec.structs.replace(self.config, **defaults)
        config = msgspec.structs.replace(config, api_key=server_key(msgspec.structs.asdict(config)))
        self._process = Child("omni.server", config)
        address = await asyncio.to_thread(self._process.wait_ready)
        self.client = AsyncClient(address, keys=config.zmq_keys, reconnect_s=2, api_key=config.api_key)
        self.client.reads_files = False  # the prompts are other people's
        return self.client

    async def stop(self) -> None:
        await self.client.close()
        self._process.stop()


class SpeechModelStage(Stage):
    """A stage on a server of its own, whose tokens are not those of the pipeline's replies."""

    _server: OwnServer

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        cls(**options)  # nothing loads before `start`

    async def stop(self) -> None:
        await self._server.stop()

    async def stats(self) -> Stats:
        stats = await self._server.client.stats()
        names = "running", "waiting", "parked", "kv_tokens_used", "preemptions"
        return Stats(**{name: getattr(stats, name) for name in names})


def checked_stage_options(request: Request, known: Collection[str]) -> dict[str, Any]:
    options = request.stage_options
    for name in options:
        if name not in known:
            raise RequestError(f"stage_options has the unknown option {name!r}: {hint(name, known)}")
    return checked_model_options(options)


def checked_model_options(options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(options.get("steer"), dict):
        options["steer"] = [options["steer"]]
    with reraising((TypeError, ValueError), RequestError, "bad stage_options"):
        checked_capture(options.get("capture"))
        check_types({name: value for name, value in options.items() if name != "capture" and value is not None})
    return options


def check_types(options: Mapping[str, Any]) -> None:
    if options:
        framing.decode(framing.encode({"type": "submit", "request_id": "-", "prompt": "", "options": options}), Submit)


def checked_capture(settings: Mapping[str, Any] | None) -> Capture | None:
    if settings is None:
        return None
    capture = Capture(**settings)
    capture.check()
    return capture

"""The model server that a stage starts for itself."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from omni.client.async_client import AsyncClient
from omni.config import HTTP_SETTINGS, PRIVATE, ServerConfig
from omni.pipeline.config import hint
from omni.pipeline.stage import Stage
from omni.runtime.process import Child
from omni.transport.messages import Stats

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
        window_mb = self.config.stream_window_mb or stage.stream_window_mb
        # Its `zmq` may open a port, which must be no way around the pipeline's key.
        api_key = self.config.api_key or stage.pipeline_api_key
        config = msgspec.structs.replace(self.config, stream_window_mb=window_mb, api_key=api_key)
        self._process = Child("omni.server", config)
        address = await asyncio.to_thread(self._process.wait_ready)
        self.client = AsyncClient(address, keys=config.zmq_keys, reconnect_s=2, api_key=api_key)
        self.client.reads_files = False  # the prompts are other people's
        return self.client

    async def stop(self) -> None:
        await self.client.close()
        self._process.stop()

    async def load(self) -> Stats:
        """Its stats, for a stage whose tokens are not those of the pipeline's replies."""
        stats = await self.client.stats()
        names = "running", "waiting", "parked", "kv_tokens_used", "preemptions"
        return Stats(**{name: getattr(stats, name) for name in names})

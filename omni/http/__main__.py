"""The gateway's process."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Callable
from importlib import import_module
from typing import Any

import msgspec
import uvicorn
import uvloop

from omni.config import ServerConfig
from omni.http.gateway import BACKLOG
from omni.runtime.process import run_child
from omni.transport.info import Info

_GRACE_SECONDS = 0.5
_RECONNECT_SECONDS = 1.0  # the server is on this machine, and does not come back
_KEEP_ALIVE_SECONDS = 120  # longer than clients and proxies keep theirs, so that they are the ones to close


class _WebServer(uvicorn.Server):
    """SIGTERM lets running replies finish. SIGINT, which the parent's exit sends, only lets them say why they end."""

    capture_signals: Any = contextlib.nullcontext  # our own handlers stay in place

    def drain(self) -> None:
        self.should_exit = True

    def stop(self) -> None:
        self.drain()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def main(settings: dict[str, Any], ready: Callable[[None], None]) -> None:
    from omni.http.app import create_app  # slow, so it waits until an interrupt would be quiet
    from omni.http.core.client import GatewayClient
    from omni.http.core.metrics import log_throughput
    from omni.http.core.service import Service
    from omni.http.openai.realtime.route import MAX_EVENT_BYTES

    async def serve(config: ServerConfig, address: str, info: Info, port: socket.socket) -> None:
        client = GatewayClient(address, reconnect_s=_RECONNECT_SECONDS, api_key=config.api_key)
        try:
            app = create_app(service := Service(config, client, info))
            server = _WebServer(
                uvicorn.Config(
                    app,
                    log_config=None,
                    access_log=False,
                    lifespan="off",
                    http="httptools",
                    ws="websockets-sansio",
                    ws_max_size=MAX_EVENT_BYTES,
                    ws_per_message_deflate=False,  # it would compress audio on the event loop
                    backlog=BACKLOG,
                    timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                )
            )
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server.drain)
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, server.stop)
            chores = asyncio.gather(log_throughput(client, config.log_interval_s), service.access.follow_keys())
            gc.freeze()  # a full collection over the libraries' objects would pause every stream
            ready(None)
            await server.serve([port])
            chores.cancel()
            await asyncio.gather(chores, return_exceptions=True)
        finally:
            await client.close()

    logging.getLogger("omni").setLevel(logging.INFO)
    config = ServerConfig.from_options(settings["config"])
    if config.load_dir is not None:
        import_module("ml_dtypes")  # now, while the model loads, or the first adapter would wait a second for it
    with socket.socket(fileno=settings["handover"]) as link:
        if not (line := link.makefile("rb").readline()):  # the parent gave up
            return
    address, info = msgspec.json.decode(line, type=tuple[str, Info])
    uvloop.run(serve(config, address, info, socket.socket(fileno=settings["port"])))


run_child(main)

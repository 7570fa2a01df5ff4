"""A pipeline's processes, from launch to shutdown."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from omni.config import PRIVATE, ServerConfig
from omni.errors import LaunchError
from omni.pipeline.config import allow_imports_beside, check_pipeline, read_stages
from omni.pipeline.front import Front
from omni.pipeline.graph import Graph
from omni.process import Child

__all__ = ["PipelineServer", "allow_imports_beside", "check_pipeline"]


class PipelineServer:
    """Create it on the main thread. It binds before any stage loads, so that a taken port fails at once."""

    def __init__(self, config: ServerConfig, stages: list[dict[str, Any]]) -> None:
        entries = read_stages(stages)
        self._config = config
        self._children: dict[str, Child] = {}
        self._drain_deadline: float | None = None
        self._goodbye = "the server shut down"
        self._resources = contextlib.ExitStack()
        limits = {
            "zmq": PRIVATE,
            "stream_window_mb": config.stream_window_mb,
            "max_buffered_mb": config.max_buffered_mb,
            "max_message_mb": config.max_message_mb + 1,  # room for the route
        }
        try:
            self._runner = self._resources.enter_context(asyncio.Runner())
            self._resources.callback(self._stop_stages)
            self._front = Front(config, self._runner.get_loop(), Graph(entries))
            self._resources.callback(lambda: self._runner.run(self._front.disconnect()))
            self._resources.callback(lambda: self._front.listener.close(self._goodbye))
            for entry in entries:
                self._children[entry.name] = Child("omni.pipeline.host", {"stage": entry, "server": limits})
            self._runner.run(self._front.connect({name: self._wait_ready(name) for name in self._children}))
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        self.address = self._front.listener.address
        self.local_address = self._front.listener.local_address
        self.info = self._front.info
        signal.signal(signal.SIGTERM, lambda *_: self.drain())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, *_: object) -> None:
        if isinstance(error, Exception):
            self._goodbye = f"the server failed: {error}"
        self._resources.close()

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Serve until drained."""

        def tick() -> bool:
            for name, child in self._children.items():
                if not child.is_alive():
                    self._front.stage_died(name)
            on_tick()
            deadline = self._drain_deadline
            return deadline is None or (len(self._front.streams) > 0 and time.monotonic() < deadline)

        self._runner.run(self._front.serve(tick))

    def drain(self) -> None:
        """Take no new requests, and let `run` return once the rest are delivered or the deadline passes."""
        if self._drain_deadline is None:
            self._front.is_draining = True
            self._drain_deadline = time.monotonic() + self._config.drain_s
            self._goodbye = f"the server shut down, after waiting up to {self._config.drain_s:g} s (--drain-s)"

    def _wait_ready(self, name: str) -> str:
        try:
            return self._children[name].wait_ready()
        except LaunchError as error:
            raise LaunchError(f"stage {name!r}: {error}") from None

    def _stop_stages(self) -> None:
        with ThreadPoolExecutor(len(self._children) or 1) as pool:
            list(pool.map(Child.stop, self._children.values()))

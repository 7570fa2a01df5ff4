"""The private server of an `Engine`."""

from collections.abc import Callable
from typing import Any

from omni.config import ServerConfig
from omni.engine.server import Server
from omni.process import run_child


def main(settings: dict[str, Any], ready: Callable[[str], None]) -> None:
    with Server(ServerConfig.from_options(settings)) as server:
        ready(server.address)
        server.run()


run_child(main)

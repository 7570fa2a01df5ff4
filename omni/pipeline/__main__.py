"""The private server of a `Pipeline`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from omni.pipeline.config import pipeline_config
from omni.pipeline.serving.server import PipelineServer
from omni.runtime.process import run_child


def main(launch: dict[str, Any], ready: Callable[[str], None]) -> None:
    settings = launch["settings"]
    config = pipeline_config(settings, launch["file"] and Path(launch["file"]))
    with PipelineServer(config, settings["stages"]) as server:
        ready(server.address)
        server.run()


run_child(main)

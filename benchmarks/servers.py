"""The servers that benchmarks share, and what Linux tells of their memory."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from omni import Engine
from omni.config import ServerConfig
from omni.http.gateway import Gateway
from omni.pipeline import Pipeline

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build"
VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


class Bench(ExitStack):
    """One run. A shared server starts when it is first used, and lasts until the run ends."""

    def __init__(self, rounds: int) -> None:
        super().__init__()
        self.rounds = rounds

    @cached_property
    def smollm(self) -> Engine:
        return self.enter_context(Engine(device="cpu", allow_load=True))

    @cached_property
    def voice(self) -> Pipeline:
        return self.enter_context(Pipeline.from_config(ROOT / "configs/voice.yaml"))


@contextmanager
def over_http(server: Engine | Pipeline, **settings: Any) -> Iterator[str]:
    """Yields the URL of a gateway to it."""
    with Gateway(ServerConfig(port=0, api_key="", log_interval_s=0, **settings)) as gateway:
        gateway.connect(server.address, server.info())
        yield gateway.url


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def reset_peak(pid: int) -> int:
    """Gives the memory that it holds now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_bytes(pid)

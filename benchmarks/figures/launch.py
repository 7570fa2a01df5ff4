"""How long a launch takes once an earlier one has run, and its peak memory. The files are in the page cache."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.reporting import Table, spread
from benchmarks.servers import VISION_MODEL, Bench, peak_bytes
from benchmarks.timing import in_turns
from omni import Engine
from omni.config import DEFAULT_MODEL, MB


def launch(model: str) -> tuple[float, float]:
    start = time.perf_counter()
    with Engine(model, device="cpu") as engine:
        return time.perf_counter() - start, peak_bytes(engine.pid) / MB


def measure(bench: Bench) -> Iterator[Table]:
    launches = in_turns({model: partial(launch, model) for model in (DEFAULT_MODEL, VISION_MODEL)}, bench.rounds)
    rows = [
        [Path(model).name, spread(own[:, 0], " s"), f"{own[:, 1].max():,.0f} MB"] for model, own in launches.items()
    ]
    yield Table("launch", ["model", "ready after", "peak memory"], rows)

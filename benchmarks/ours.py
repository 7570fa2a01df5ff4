"""Our server as the benchmarks use it: in its own process, streaming to a client in this one."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omni import AsyncClient, Capture, Engine
from omni.cli.bench import Job, time_jobs

THREE_LAYERS = Capture([2, 15, 27])


def time_on(engine: Engine, jobs: Sequence[Job], capture: Capture | None = THREE_LAYERS) -> float:
    return time_at(engine.address, jobs, capture=capture)


def time_at(address: str, jobs: Sequence[Job], **options: Any) -> float:
    async def run() -> float:
        async with AsyncClient(address) as client:
            return await time_jobs(client, jobs, **options)

    return asyncio.run(run())


def peak_bytes(pid: int) -> int:
    line = next(each for each in Path(f"/proc/{pid}/status").read_text().splitlines() if each.startswith("VmHWM"))
    return int(line.split()[1]) << 10

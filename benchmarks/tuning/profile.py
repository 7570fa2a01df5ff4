"""Where a workload's time goes in a CPU server, by kernel, with the client in another process."""

import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Annotated, Any, Literal
from unittest import mock

import typer

from benchmarks.reporting import Table
from benchmarks.timing import THREE_LAYERS, time_at
from omni.cli.bench import NAMES, workload
from omni.config import PRIVATE, ServerConfig
from omni.server.model_server import ModelServer


def profile(address: str, name: str, rounds: int) -> Table:
    from omni.kernels.cpu.team import Kernel  # late, since the server sets up OpenMP before torch is imported

    seconds: Counter[str] = Counter()
    call = Kernel.__call__

    def timed(kernel: Any, job: Any, work: int) -> None:
        start = time.perf_counter()
        call(kernel, job, work)
        seconds[kernel._function.__name__] += time.perf_counter() - start

    def run() -> float:
        return client.submit(time_at, address, workload(name), capture=THREE_LAYERS).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        run()
        with mock.patch.object(Kernel, "__call__", timed):
            total = sum(run() for _ in range(rounds))
    seconds["outside the kernels"] = total - seconds.total()
    rows = [[part, f"{spent / rounds:.2f}", f"{spent / total:.0%}"] for part, spent in seconds.most_common()]
    return Table("profile", [f"`{name}`, in {total / rounds:.2f} s", "seconds", "share"], rows)


def main(
    name: Literal[NAMES],
    rounds: int = 5,
    quantize: Annotated[Literal["int8", "int4"] | None, typer.Option(help="With --int8-activations.")] = None,
) -> None:
    config = ServerConfig(zmq=PRIVATE, device="cpu", quantize=quantize, int8_activations=bool(quantize))
    with ModelServer(config) as server, ThreadPoolExecutor(1) as thread:
        profiling = thread.submit(profile, server.address, name, rounds)
        server.run(lambda: server.drain() if profiling.done() else None)
        print(profiling.result())

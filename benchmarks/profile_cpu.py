"""Where a workload's time goes in a CPU server, beside the floor, with the client in another process."""

import argparse
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any
from unittest import mock

from benchmarks.ours import THREE_LAYERS, time_at
from omni.cli.bench import NAMES, workload
from omni.config import PRIVATE, ServerConfig
from omni.server.model_server import ModelServer


def consume(address: str, name: str) -> tuple[float, float]:
    """Our time, and the floor."""
    from benchmarks.peers import floor

    with floor() as floor_of:
        return time_at(address, workload(name), capture=THREE_LAYERS), floor_of(workload(name))


def profile(address: str, name: str, rounds: int) -> None:
    from omni.kernels.cpu.team import Kernel  # late, since the server sets up OpenMP before torch is imported

    seconds: Counter[str] = Counter()
    call = Kernel.__call__

    def timed(kernel: Any, job: Any, work: int) -> None:
        start = time.perf_counter()
        call(kernel, job, work)
        seconds[kernel._function.__name__] += time.perf_counter() - start

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        client.submit(consume, address, name).result()
        with mock.patch.object(Kernel, "__call__", timed):
            runs = [client.submit(consume, address, name).result() for _ in range(rounds)]
    total, least = map(sum, zip(*runs, strict=True))
    seconds["outside the kernels"] = total - seconds.total()
    print(f"{name}: {total / rounds:.2f} s, {total / least:.2f}x the floor of {least / rounds:.2f} s")
    for part, spent in seconds.most_common():
        print(f"  {part:20} {spent / rounds:6.2f} s {spent / total:4.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantize", choices=["int8", "int4"], help="with --int8-activations")
    arguments = parser.parse_args()
    with (
        ModelServer(
            ServerConfig(
                zmq=PRIVATE, device="cpu", quantize=arguments.quantize, int8_activations=bool(arguments.quantize)
            )
        ) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        profiling = thread.submit(profile, server.address, arguments.workload, arguments.rounds)
        server.run(lambda: server.drain() if profiling.done() else None)
        profiling.result()


if __name__ == "__main__":
    main()

"""Where a workload's time goes: on the GPU by kernel, and on the host by phase of the step loop. Needs no network."""

import multiprocessing
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.models import Shape, save_config
from benchmarks.phases import PHASES, timing
from benchmarks.timing import time_at
from omni import Capture
from omni.cli.bench import Job
from omni.runner.runner import ModelRunner
from tests.servers import serve_in_thread

RUNNER_PHASES = {name: [(ModelRunner, name)] for name in ("launch", "sample", "collect")}  # the last one waits
WAYS: dict[str, dict[str, Any]] = {
    "bare": {},
    "layers": {"capture": Capture([1, 2, 3], dtype="bfloat16")},
    "sampled": {"temperature": 1.0, "top_p": 0.9},
}


def send(address: str, jobs: list[Job], way: str) -> tuple[float, float]:
    """Seconds on the clock, and of the client's CPU."""

    start = time.process_time()
    return time_at(address, jobs, **WAYS[way]), time.process_time() - start


def report(clients: ProcessPoolExecutor, address: str, workload: str, vocab_size: int, num_kernels: int) -> None:
    *sizes, way = workload.split(":")
    count, prompt_length, num_new = map(int, sizes)

    def run() -> tuple[float, float]:
        jobs = [Job(random.choices(range(vocab_size), k=prompt_length), num_new) for _ in range(count)]
        return clients.submit(send, address, jobs, way).result()

    run()
    phases: Counter[str] = Counter()
    with timing(PHASES | RUNNER_PHASES, phases):
        seconds, client_seconds = run()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:  # in a run of its own, since it slows the host
        run()
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name == "CUDA":
            nanoseconds[event.name()] += event.duration_ns()
            launches[event.name()] += 1
    print(f"{workload}: {1000 * seconds:.0f} ms, of which kernels and copies take {nanoseconds.total() / 1e6:.0f}")
    print("  host:", *(f"{name} {1000 * each:.0f}," for name, each in phases.items()), end=" ")
    print(f"client's CPU {1000 * client_seconds:.0f}")
    for name, total in nanoseconds.most_common(num_kernels):
        print(f"  {total / 1e6:7.1f} ms = {launches[name]:6} x {total / launches[name] / 1e3:7.1f} us  {name:.100}")


def main(
    workloads: Annotated[list[str], typer.Argument(help=f"Each is REQUESTS:PROMPT:NEW:{'|'.join(WAYS)}.")],
    shape: Shape = "llama-3.1-8b",
    quantize: str | None = None,
    kernels: Annotated[int, typer.Option(help="How many to list.")] = 12,
) -> None:
    settings = {"load_format": "dummy", "device": "cuda", "max_model_len": 4096, "quantize": quantize}
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        tempfile.TemporaryDirectory() as folder,
        serve_in_thread(model=str(save_config(shape, Path(folder))), **settings) as client,
    ):
        print("fallbacks:", client.info().fallbacks)
        for workload in workloads:
            report(clients, client.address, workload, client.info().vocab_size, kernels)

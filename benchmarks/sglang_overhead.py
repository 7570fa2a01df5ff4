"""What three streamed layers and a steer cost through the SGLang backend, against bare SGLang with neither.

Without a GPU, run it in the environment that tests/sglang/install.sh builds:
    PYTHONPATH=tests/sglang/shims .venv-sglang/bin/python -m benchmarks.sglang_overhead
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np

from omni import AsyncClient, Capture, Engine, Steer
from omni.backends.sglang import engine
from omni.checkpoint import Checkpoint
from omni.cli.bench import Job, time_jobs, workload
from omni.config import DEFAULT_MODEL
from omni.transport.info import Info

# A workload, the way to run it, what that is measured against, and the most that their ratio should be.
TARGETS = [
    ("uniform", "layers", "bare", 1.05),
    ("uniform", "steered", "layers", 1.05),
    ("prefix", "layers", "bare", 1.2),
]
KV_TOKENS = 32_768


def start_bare(model: str, info: Info, folder: str) -> Any:
    """SGLang's own engine, with the device, dtype and sizes that ours chose."""
    on_cpu = info.device == "cpu"
    engine.prepare_environment(on_cpu, f"{folder}/ranks")
    import sglang

    return sglang.Engine(
        model_path=str(Checkpoint.open(model).folder),
        device=info.device,
        dtype=info.dtype,
        attention_backend="torch_native" if on_cpu else None,
        max_running_requests=info.max_num_seqs,
        max_total_tokens=KV_TOKENS,
        sleep_on_idle=True,  # or it would take a core from the other's rounds
    )


def time_bare(bare: Any, jobs: list[Job]) -> float:
    """One call for the whole batch, and no streaming: its fastest way."""
    params = [{"max_new_tokens": job.max_tokens, "temperature": 0, "ignore_eos": True} for job in jobs]
    start = time.perf_counter()
    replies = bare.generate(input_ids=[job.prompt for job in jobs], sampling_params=params)
    seconds = time.perf_counter() - start
    if [len(reply["output_ids"]) for reply in replies] != [job.max_tokens for job in jobs]:
        raise RuntimeError("bare SGLang cut a reply short")
    return seconds


async def time_ours(address: str, jobs: list[Job], **options: Any) -> float:
    async with AsyncClient(address, timeout=120) as client:
        await client.info()
        return await time_jobs(client, jobs, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--layers", default="2,15,27")
    parser.add_argument("--requests", type=int, default=32, help="how many of the workload's 32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    layers = [int(layer) for layer in arguments.layers.split(",")]

    settings = {"backend": "sglang", "capture_layers": layers, "kv_cache_tokens": KV_TOKENS}
    with Engine(arguments.model, **settings) as ours, tempfile.TemporaryDirectory() as folder:
        info = ours.info()
        bare = start_bare(arguments.model, info, folder)

        def time_through_us(jobs: list[Job], **options: Any) -> float:
            return bare.loop.run_until_complete(time_ours(ours.address, jobs, capture=Capture(layers), **options))

        steer = Steer(layers[1], np.random.default_rng(0).normal(size=info.hidden_size))
        ways = {"bare": partial(time_bare, bare), "layers": time_through_us}
        ways["steered"] = partial(time_through_us, steer=steer)
        for run in ways.values():
            run([Job(job.prompt, 4) for job in workload("uniform", info.vocab_size)[:4]])
        times: dict[tuple[str, str], list[float]] = {(name, way): [] for name, *two, _ in TARGETS for way in two}
        for number in range(arguments.rounds):
            for name, way in sorted(times, reverse=number % 2 == 1):
                times[name, way].append(ways[way](workload(name, info.vocab_size)[: arguments.requests]))
                print(f"round {number + 1}: {name}, {way}: {times[name, way][-1]:.2f} s", flush=True)
    bare.shutdown()

    for name, way, base, target in TARGETS:
        own, other = (statistics.median(times[name, each]) for each in (way, base))
        print(f"{name}: {way} {own:.2f} s, {base} {other:.2f} s, ratio {own / other:.3f} (target: at most {target})")


if __name__ == "__main__":
    main()

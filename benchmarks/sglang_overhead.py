"""`uniform` with three layers streamed through the SGLang backend, against bare SGLang with no states.

Without a GPU, run it in the environment that tests/sglang/install.sh builds:
    PYTHONPATH=tests/sglang/shims .venv-sglang/bin/python -m benchmarks.sglang_overhead
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

from omni import AsyncClient, Capture, Engine
from omni.backends.sglang import internals
from omni.checkpoint import Checkpoint
from omni.cli.bench import Job, time_jobs, workload
from omni.config import DEFAULT_MODEL
from omni.transport.info import Info

TARGET = 1.05
KV_TOKENS = 32_768


def start_bare(model: str, info: Info, folder: str) -> Any:
    """SGLang's own engine, with the device, dtype and sizes that ours chose."""
    on_cpu = info.device == "cpu"
    internals.prepare_environment(on_cpu, f"{folder}/ranks")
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


async def time_ours(address: str, jobs: list[Job], layers: list[int]) -> float:
    async with AsyncClient(address, timeout=120) as client:
        await client.info()
        return await time_jobs(client, jobs, capture=Capture(layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--layers", default="2,15,27")
    parser.add_argument("--requests", type=int, default=32, help="how many of the workload's 32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    layers = [int(layer) for layer in arguments.layers.split(",")]

    settings = {"backend": "sglang", "capture_layers": layers, "kv_cache_tokens": KV_TOKENS}
    with Engine(arguments.model, **settings) as ours, tempfile.TemporaryDirectory() as folder:
        info = ours.info()
        bare = start_bare(arguments.model, info, folder)
        variants = {
            "bare": lambda jobs: time_bare(bare, jobs),
            "ours": lambda jobs: bare.loop.run_until_complete(time_ours(ours.address, jobs, layers)),
        }
        for run in variants.values():
            run([Job(job.prompt, 4) for job in workload("uniform", info.vocab_size)[:4]])
        times: dict[str, list[float]] = {name: [] for name in variants}
        for number in range(arguments.rounds):
            for name in sorted(variants, reverse=number % 2 == 1):
                times[name].append(variants[name](workload("uniform", info.vocab_size)[: arguments.requests]))
            print(f"round {number + 1}: bare {times['bare'][-1]:.2f} s, ours {times['ours'][-1]:.2f} s", flush=True)
    bare.shutdown()

    bare_s, ours_s = (statistics.median(times[name]) for name in ("bare", "ours"))
    print(f"median: bare SGLang {bare_s:.2f} s, with layers {arguments.layers} streamed {ours_s:.2f} s")
    print(f"ratio {ours_s / bare_s:.3f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()

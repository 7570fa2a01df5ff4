"""What three streamed layers and a steer cost through the SGLang backend, against bare SGLang with neither.

Without a GPU, run it in the environment that tests/sglang/install.sh builds:
    PYTHONPATH=tests/sglang/shims .venv-sglang/bin/python -m benchmarks sglang-overhead
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.reporting import Table, ratio
from benchmarks.timing import in_turns, time_at
from omni import Capture, Engine, Steer
from omni.backends.sglang import engine
from omni.checkpoint import Checkpoint
from omni.cli.bench import Job, workload
from omni.config import DEFAULT_MODEL
from omni.transport.info import Info

# A workload, the way to run it, what that is measured against, and the most that their ratio should be.
TARGETS = [
    ("uniform", "layers", "bare", 1.05),
    ("uniform", "steered", "layers", 1.05),
    ("prefix", "layers", "bare", 1.2),
]
KV_TOKENS, LAYERS = 32_768, [2, 15, 27]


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


def main(
    model: str = DEFAULT_MODEL,
    requests: Annotated[int, typer.Option(help="How many of each workload's 32.")] = 32,
    rounds: int = 3,
) -> None:
    def time_ours(jobs: list[Job], **options: Any) -> float:
        """In a thread, since SGLang's engine keeps this one's event loop."""
        return thread.submit(time_at, ours.address, jobs, capture=Capture(LAYERS), **options).result()

    def run(name: str, way: str) -> float:
        return ways[way](workload(name, info.vocab_size)[:requests])

    settings = {"backend": "sglang", "capture_layers": LAYERS, "kv_cache_tokens": KV_TOKENS}
    with Engine(model, **settings) as ours, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        bare = start_bare(model, info := ours.info(), folder)
        steer = Steer(LAYERS[1], np.random.default_rng(0).normal(size=info.hidden_size))
        ways = {"bare": partial(time_bare, bare), "layers": time_ours, "steered": partial(time_ours, steer=steer)}
        times = in_turns({(name, way): partial(run, name, way) for name, *two, _ in TARGETS for way in two}, rounds)
    bare.shutdown()
    rows = [[name, way, base, ratio(times[name, way], times[name, base]), most] for name, way, base, most in TARGETS]
    print(Table("sglang", ["workload", "way", "against", "ratio of times", "target"], rows))

"""The GPU path against its targets. Needs no network."""

import multiprocessing
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks.gpu.models import SHAPES, Shape, capture_rows, error_ratio, save_config, transformers_twin
from benchmarks.timing import in_turns, time_at
from omni import Capture, Engine
from omni.cli.bench import Job

PEER_SECONDS = 100  # transformers gets this long, so that the whole run fits in ten minutes


def make_jobs(count: int, longest: int, vocab_size: int) -> list[Job]:
    """The same lengths each time, and new tokens."""
    lengths = random.Random(0)
    sizes = [
        (lengths.randint(min(100, longest), longest), lengths.randint(min(100, longest), longest)) for _ in range(count)
    ]
    return [Job(random.choices(range(vocab_size), k=prompt), new) for prompt, new in sizes]


def time_ours(engine: Engine, count: int, longest: int, rounds: int) -> dict[str, float]:
    def run(capture: Capture | None) -> float:
        return time_at(engine.address, make_jobs(count, longest, info.vocab_size), capture=capture)

    info = engine.info()
    # In the model's own 16 bits, as a consumer that wants speed would ask.
    layers = Capture(
        [2, info.num_layers // 2, info.num_layers - 3], dtype=None if info.dtype == "float32" else info.dtype
    )
    time_at(engine.address, make_jobs(8, 100, info.vocab_size), capture=layers)
    times = in_turns({"bare": partial(run, None), "captured": partial(run, layers)}, rounds, warm_up=False)
    short, long = [time_at(engine.address, [Job([length] * 100, length)]) for length in (16, 272)]
    return {name: statistics.median(each) for name, each in times.items()} | {"step": (long - short) / 256}


def time_transformers(folder: Path, device: str, jobs: list[Job], answer: Any) -> None:
    """In a process of its own, since the batching thread never ends by itself."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model = transformers_twin(folder, device, torch.bfloat16)
    sizes = {} if device == "cuda" else {"num_blocks": 64, "max_batch_tokens": 256}
    manager = model.init_continuous_batching(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=ContinuousBatchingConfig(**sizes),
    )
    manager.start()
    for batch in ([Job([1] * 100, 8)] * 8, jobs):
        start = time.perf_counter()
        for job in batch:
            manager.add_request(job.prompt, max_new_tokens=job.max_tokens)
        made = sum(len(manager.get_result(timeout=600).generated_tokens) for _ in batch)
        assert made == sum(job.max_tokens for job in batch)
        answer.send(time.perf_counter() - start)


def speedup_over_peer(folder: Path, device: str, jobs: list[Job], our_seconds: float) -> str:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=time_transformers, args=(folder, device, jobs, theirs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(PEER_SECONDS):
            return "unknown, since it didn't warm up in time"
        ours.recv()
        if not ours.poll(PEER_SECONDS):
            return f"more than {PEER_SECONDS / our_seconds:.2f}x"
        return f"{ours.recv() / our_seconds:.2f}x"
    except EOFError:
        return "unknown, since it failed"
    finally:
        process.kill()
        process.join()


def memory_bandwidth(device: str) -> float:
    """Bytes a second, read and written, of a large copy."""
    source = torch.ones(1 << (30 if device == "cuda" else 26), dtype=torch.uint8, device=device)
    target = source.clone()
    target[0].item()  # waits for the device
    start = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    target[0].item()
    return 20 * 2 * source.nbytes / (time.perf_counter() - start)


def report(name: str, folder: Path, device: str, count: int, longest: int, rounds: int) -> None:
    with Engine(folder, load_format="dummy", device=device, max_model_len=2048) as engine:
        ours = time_ours(engine, count, longest, rounds)
        captured = capture_rows(engine)
    jobs = make_jobs(count, longest, SHAPES[name]["vocab_size"])
    num_tokens = sum(job.max_tokens for job in jobs)
    print(f"{name}: {num_tokens / ours['bare']:.0f} tokens/s; {num_tokens / ours['captured']:.0f} with three layers")
    print(f"  capture costs {1 - ours['bare'] / ours['captured']:.1%} of throughput (target: at most 5%)")
    speedup = speedup_over_peer(folder, device, jobs, ours["captured"])
    print(f"  speed over transformers' continuous batching: {speedup} (target: at least 1.5x)")

    model = transformers_twin(folder, device, torch.bfloat16)
    step_bytes = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    del model
    share = step_bytes / ours["step"] / memory_bandwidth(device)
    print(f"  one request decodes at {share:.0%} of the memory bandwidth (target for 8B: at least 65%)")
    print(
        f"  rows err {error_ratio(folder, device, torch.bfloat16, captured):.2f}x as much as transformers' (target: 2x)"
    )
    torch.cuda.empty_cache()  # or the next server would find the memory taken


def main(
    shape: Shape | None = None,
    device: Literal["cuda", "cpu"] = "cuda",
    requests: int = 256,
    longest: int = 1024,
    rounds: int = 1,
) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device to measure")
    for name in [shape] if shape else ["qwen3-0.6b", "llama-3.1-8b"]:
        with tempfile.TemporaryDirectory() as folder:
            report(name, save_config(name, Path(folder)), device, requests, longest, rounds)

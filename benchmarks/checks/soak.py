"""Many clients, many requests, kills and aborts, on a tiny random-weight model. Fails if any row goes astray."""

import multiprocessing
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from omni import Capture, Client, Engine

CLIENTS_PER_PROCESS = 25
MAX_TOKENS = 8
MAX_GROWTH_MB = 16


def run_client(address: str, expected: list[Any], count: int, seed: int) -> Counter[str]:
    """Each stream must be the start, or the whole, of what an undisturbed request gave."""
    rng, tally = random.Random(seed), Counter[str]()
    with Client(address, timeout=120) as client:
        for _ in range(count):
            prompt, reference = rng.choice(expected)
            abort_after = rng.randrange(MAX_TOKENS) if rng.random() < 0.1 else None
            salt = str(rng.randrange(4) or rng.random())  # a quarter miss the prefix cache
            stream = client.stream(prompt, max_tokens=MAX_TOKENS, capture=Capture([1, 3]), cache_salt=salt)
            num_rows = 0
            for index, chunk in enumerate(stream):
                assert chunk.positions.tolist() == list(range(num_rows, num_rows + len(chunk.positions)))
                for layer, rows in chunk.hidden.items():
                    np.testing.assert_allclose(rows, reference[layer][chunk.positions], atol=1e-4)
                num_rows += len(chunk.positions)
                if index == abort_after:
                    stream.abort()
            aborted = chunk.finish_reason == "abort"
            assert num_rows == len(reference[1]) or (aborted and abort_after is not None)
            tally.update(requests=1, rows=num_rows, aborted=aborted)
    return tally


def run_process(address: str, expected: list[Any], count: int, seed: int) -> Counter[str]:
    seeds = range(seed * CLIENTS_PER_PROCESS, (seed + 1) * CLIENTS_PER_PROCESS)
    with ThreadPoolExecutor(CLIENTS_PER_PROCESS) as pool:
        return sum(pool.map(lambda each: run_client(address, expected, count, each), seeds), Counter())


def stall(address: str, ready: Any) -> None:
    """Holds full windows until it is killed."""
    client = Client(address, timeout=120)
    streams = [client.stream([1] * 20, max_tokens=200, capture=Capture("all")) for _ in range(4)]
    next(streams[0])
    ready.set()
    time.sleep(3600)


def main(clients: int = 200, requests: int = 10_000) -> None:
    from benchmarks.gpu.models import save_config  # imports torch, which the clients' processes don't need

    num_processes = -(-clients // CLIENTS_PER_PROCESS)
    per_client = -(-requests // (num_processes * CLIENTS_PER_PROCESS))
    context, rng = multiprocessing.get_context("spawn"), random.Random(0)
    limits = {"kv_cache_tokens": 2048, "state_cache_mb": 1, "stream_window_mb": 0.02, "lease_s": 5}
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(save_config("tiny", Path(folder)), load_format="dummy", zmq="tcp://127.0.0.1:*", **limits) as engine,
        context.Pool(num_processes) as pool,
    ):
        prompts = [rng.choices(range(512), k=rng.randint(1, 60)) for _ in range(50)]
        results = engine.map(prompts, max_tokens=MAX_TOKENS, capture=Capture([1, 3]))
        expected = [(prompt, result.hidden) for prompt, result in zip(prompts, results, strict=True)]
        start, memory_mb, kills = time.monotonic(), [], 0
        work = pool.starmap_async(
            run_process, [(engine.address, expected, per_client, n) for n in range(num_processes)]
        )
        while not work.ready():
            ready = context.Event()
            victim = context.Process(target=stall, args=(engine.address, ready))
            victim.start()
            kills += ready.wait(60)
            victim.kill()
            victim.join()
            memory_mb.append(psutil.Process(engine.pid).memory_info().rss / 2**20)
            work.wait(2)
        tally, seconds = sum(work.get(), Counter[str]()), time.monotonic() - start
        time.sleep(limits["lease_s"] + 2)
        stats = engine.stats()
    print(f"{dict(tally)} in {seconds:.0f} s, {kills} clients killed, {stats.preemptions} preemptions: no row lost")
    print(f"server memory, MB: {' '.join(f'{each:.0f}' for each in memory_mb)}")
    assert (stats.running, stats.waiting, stats.kv_tokens_used, stats.buffered_bytes, stats.clients) == (0, 0, 0, 0, 1)
    assert memory_mb[-1] - memory_mb[len(memory_mb) // 3] < MAX_GROWTH_MB

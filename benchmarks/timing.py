"""Timing on a machine whose speed drifts: the ways to be compared take turns, and are compared within a round."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from threading import Thread
from typing import Any, TypeVar

import numpy as np

from omni import AsyncClient, Capture, Client
from omni.cli.bench import Job, time_jobs

THREE_LAYERS = Capture([2, 15, 27])

Way = TypeVar("Way")


def in_turns(ways: Mapping[Way, Callable[[], Any]], rounds: int, *, warm_up: bool = True) -> dict[Way, np.ndarray]:
    """What each way returned in each round. Each round starts with the next way, so that drift favours none."""
    results: dict[Way, list[Any]] = {name: [] for name in ways}
    order = deque(ways)
    for _ in range(warm_up + rounds):
        for name in order:
            results[name].append(ways[name]())
        order.rotate(-1)
    return {name: np.array(own[warm_up:]) for name, own in results.items()}


def seconds(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def prompt(length: int) -> list[int]:
    """New each time, so that no cache has it."""
    return random.choices(range(1000, 6000), k=length)


def time_at(address: str, jobs: Sequence[Job], each: Sequence[Mapping[str, Any]] = ({},), **options: Any) -> float:
    """Seconds to stream all the jobs at once. The jobs take the further options in `each` by turns."""

    async def run() -> float:
        async with AsyncClient(address, timeout=120) as client:
            await client.info()
            runs = (time_jobs(client, [job], **options, **each[at % len(each)]) for at, job in enumerate(jobs))
            start = time.perf_counter()
            await asyncio.gather(*runs)
            return time.perf_counter() - start

    return asyncio.run(run())


def longest_gap(address: str, work: Callable[[], object]) -> float:
    """Seconds between two tokens of another client's stream, while `work` runs."""
    arrivals: list[float] = []
    with Client(address) as other, other.stream([1], max_tokens=1000, ignore_eos=True) as stream:
        next(stream)
        listener = Thread(target=lambda: arrivals.extend(time.perf_counter() for _ in stream))
        listener.start()
        time.sleep(0.05)
        work()
        time.sleep(0.05)
        stream.abort()
        listener.join()
    return max(later - earlier for earlier, later in pairwise(arrivals))

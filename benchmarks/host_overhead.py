"""What a step costs without a model: scheduler, output processor, detokenizer and transport, to a real client."""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import time
from itertools import pairwise
from typing import Any
from unittest import mock

import numpy as np

from omni import AsyncClient, Capture
from omni.backends import fake
from omni.config import PRIVATE, ServerConfig
from omni.engine.server import Server
from scheduling import StepResult
from scheduling.plan import Plan

NUM_RUNNING = 256
NUM_STEPS = 200
WIDTH = 576


class InstantRunner:
    """Hands back rows that were made in advance, as a GPU's pinned buffer would."""

    def __init__(self, *_: object) -> None:
        self._rows = np.ones((3, 4096, WIDTH), np.float32)
        self.launches: list[tuple[float, float]] = []  # wall time, and this process's CPU time

    def check(self, _: object) -> None:
        pass

    def launch(self, plan: Plan) -> StepResult:
        if plan.num_rows == len(plan.computed) == NUM_RUNNING:
            self.launches.append((time.perf_counter(), time.process_time()))
        else:
            time.sleep(0.02)  # or the first requests would be over before the last have come
        tapped = [self._rows[:, : len(tap.positions)] for tap in plan.taps]
        return StepResult([65 for span, _ in plan.computed if span.samples], tapped=tapped)

    def sample(self, result: StepResult) -> StepResult:
        return result

    collect = sample


def consume(address: str, num_waiting: int) -> None:
    async def run() -> None:
        async with AsyncClient(address) as client:

            def submit(max_tokens: int) -> Any:
                prompt = random.choices(range(1000), k=8)
                return client.stream(prompt, max_tokens=max_tokens, capture=Capture([1, 2, 3]))

            async def drain(stream: Any) -> None:
                async for _ in stream:
                    pass

            running = [submit(NUM_STEPS + num_waiting // 50) for _ in range(NUM_RUNNING)]
            waiting = [submit(1000) for _ in range(num_waiting)]
            await asyncio.gather(*map(drain, running))
            del waiting

    asyncio.run(run())


def step_ms(num_waiting: int) -> tuple[float, float]:
    runner = InstantRunner()
    config = ServerConfig(backend="fake", zmq=PRIVATE, overlap=True, max_num_seqs=NUM_RUNNING, drain_s=0)
    with mock.patch.multiple(fake, FakeRunner=lambda *_: runner, HIDDEN_SIZE=WIDTH), Server(config) as server:
        client = multiprocessing.get_context("spawn").Process(target=consume, args=(server.address, num_waiting))
        client.start()
        server.run(lambda: None if client.is_alive() else server.drain())
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(runner.launches)]
    wall, cpu = (1000 * statistics.median(column) for column in zip(*steps, strict=True))
    return wall, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--waiting", type=int, nargs="+", default=[0, 1000, 10_000])
    arguments = parser.parse_args()
    rounds = [[step_ms(count) for count in arguments.waiting] for _ in range(arguments.rounds)]
    for count, (wall, cpu) in zip(arguments.waiting, np.median(rounds, axis=0), strict=True):
        print(f"{NUM_RUNNING} running, {count:6} waiting: {wall:.2f} ms a step ({cpu:.2f} ms of the server's CPU time)")


if __name__ == "__main__":
    main()

"""What a step costs outside the model: scheduler, splitter, detokenizer and transport, to a real client."""

import asyncio
import contextlib
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.phases import PHASES, timing
from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns
from omni import AsyncClient, Capture
from omni.backends import fake
from omni.config import PRIVATE, ServerConfig
from omni.program.computation import ComputationTable
from omni.server.model_server import ModelServer
from scheduling import StepResult
from scheduling.plan import Plan

NUM_STEPS = 200
WIDTH = 576


class InstantRunner(fake.FakeRunner):
    """Hands back rows that were made in advance, as a GPU's pinned buffer would."""

    def __init__(self, num_running: int) -> None:
        self.computations = ComputationTable()
        self._num_running = num_running
        self._rows = np.ones((3 * 4096, WIDTH), np.float32)
        self.all_have_come = False  # until then, intake competes with the steps
        self.seconds: Counter[str] = Counter()  # in each phase so far
        self.clocks: list[list[float]] = []  # at each launch: the time and `seconds`, if the batch is full

    def launch(self, plan: Plan) -> StepResult:
        if self.all_have_come and plan.num_rows == len(plan.block_tables) == self._num_running:
            self.clocks.append([time.perf_counter(), *(self.seconds[phase] for phase in PHASES)])
        else:
            self.clocks.append([np.nan] * (1 + len(PHASES)))
            time.sleep(0.02)  # or the first requests would be over before the last have come
        tapped = [self._rows[: 3 * len(tap.rows)].reshape(3, -1, WIDTH) for tap in plan.taps]
        return StepResult([65] * int(plan.batch.samples.sum()), tapped=tapped)

    def collect(self, result: StepResult) -> StepResult:
        return result


def consume(address: str, num_running: int, num_waiting: int) -> None:
    async def run() -> None:
        async with AsyncClient(address) as client:

            def submit(max_tokens: int) -> Any:
                prompt = random.choices(range(1000), k=8)
                return client.stream(prompt, max_tokens=max_tokens, capture=Capture([1, 2, 3]))

            async def drain(stream: Any) -> None:
                async for _ in stream:
                    pass

            running = [submit(NUM_STEPS + num_waiting // 25) for _ in range(num_running)]
            waiting = [submit(1000) for _ in range(num_waiting)]
            await asyncio.gather(*map(drain, running))
            del waiting

    asyncio.run(run())


def step_ms(num_running: int, num_waiting: int) -> np.ndarray:
    """The mean step and phases, so that acknowledgements and garbage collections count."""
    runner = InstantRunner(num_running)
    config = ServerConfig(backend="fake", zmq=PRIVATE, overlap=True, max_num_seqs=num_running, drain_s=0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(fake, FakeRunner=lambda *_: runner, HIDDEN_SIZE=WIDTH))
        stack.enter_context(timing(PHASES, runner.seconds))
        server = stack.enter_context(ModelServer(config))
        arguments = server.address, num_running, num_waiting
        client = multiprocessing.get_context("spawn").Process(target=consume, args=arguments)
        client.start()

        def tick() -> None:
            stats = server.dispatcher.stats()
            runner.all_have_come |= stats.running + stats.waiting == num_running + num_waiting
            if not client.is_alive():
                server.drain()

        server.run(tick)
    return 1000 * np.nanmean(np.diff(runner.clocks, axis=0), axis=0)


def measure(bench: Bench) -> Iterator[Table]:
    cases = (64, 0), (256, 0), (256, 10_000)
    times = in_turns({case: partial(step_ms, *case) for case in cases}, bench.rounds, warm_up=False)
    rows = [
        [running, f"{waiting:,}", spread(own[:, 0], " ms"), *(f"{ms:.2f}" for ms in np.median(own[:, 1:], axis=0))]
        for (running, waiting), own in times.items()
    ]
    yield Table("host", ["running", "waiting", "a step", *PHASES], rows)

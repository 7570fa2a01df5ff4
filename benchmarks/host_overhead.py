"""What a step costs without a model: scheduler, splitter, detokenizer and transport, to a real client."""

import argparse
import asyncio
import contextlib
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from omni import AsyncClient, Capture
from omni.backends import fake
from omni.config import PRIVATE, ServerConfig
from omni.program.computation import ComputationTable
from omni.server.dispatch import Dispatcher
from omni.server.model_server import ModelServer
from omni.transport.streams import Streams
from scheduling import StepResult
from scheduling.core.scheduler import Scheduler
from scheduling.plan import Plan
from scheduling.splitter import OutputSplitter

NUM_STEPS = 200
WIDTH = 576
PHASES = {
    "plan": [(Scheduler, "next_step"), (Scheduler, "complete")],
    "split": [(OutputSplitter, "split")],
    "publish": [(Dispatcher, "publish")],
    "acknowledge": [(Streams, "acknowledge")],
}


class InstantRunner(fake.FakeRunner):
    """Hands back rows that were made in advance, as a GPU's pinned buffer would."""

    def __init__(self, num_running: int) -> None:
        self.computations = ComputationTable()
        self._num_running = num_running
        self._rows = np.ones((3 * 4096, WIDTH), np.float32)
        self.all_have_come = False  # until then, intake competes with the steps
        self.seconds: Counter[str] = Counter()  # in each phase so far
        self.clocks: list[list[float]] = []  # at each launch of a full batch: the time, then `seconds`

    def launch(self, plan: Plan) -> StepResult:
        if self.all_have_come and plan.num_rows == len(plan.block_tables) == self._num_running:
            self.clocks.append([time.perf_counter(), *(self.seconds[phase] for phase in PHASES)])
        else:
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


def timed(method: Callable[..., Any], seconds: Counter[str], phase: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        seconds[phase] += time.perf_counter() - start
        return result

    return call


def step_ms(num_running: int, num_waiting: int) -> np.ndarray:
    """The mean step and phases, so that acknowledgements and garbage collections count."""
    runner = InstantRunner(num_running)
    config = ServerConfig(backend="fake", zmq=PRIVATE, overlap=True, max_num_seqs=num_running, drain_s=0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(fake, FakeRunner=lambda *_: runner, HIDDEN_SIZE=WIDTH))
        for phase, methods in PHASES.items():
            for owner, name in methods:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), runner.seconds, phase)))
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
    return 1000 * np.diff(runner.clocks, axis=0).mean(axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--running", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--waiting", type=int, nargs="*", default=[1000, 10_000], help="beside the last of --running")
    arguments = parser.parse_args()
    cases = [(count, 0) for count in arguments.running] + [(arguments.running[-1], each) for each in arguments.waiting]
    rounds = np.array([[step_ms(*case) for case in cases] for _ in range(arguments.rounds)])
    for (running, waiting), times in zip(cases, rounds.swapaxes(0, 1), strict=True):
        step, *phases = np.median(times, axis=0)
        parts = ", ".join(f"{name} {ms:.1f}" for name, ms in zip(PHASES, phases, strict=True))
        spread = f"{times[:, 0].min():.1f}-{times[:, 0].max():.1f}"
        print(f"{running:4} running, {waiting:6} waiting: {step:.1f} ms a step ({spread}): {parts}")


if __name__ == "__main__":
    main()

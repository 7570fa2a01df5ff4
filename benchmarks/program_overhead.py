"""What a gated steer on every request costs, with three layers streaming, as a mean of ratios within turns."""

import argparse
import asyncio
from collections.abc import Sequence

import numpy as np

from benchmarks.ours import THREE_LAYERS
from omni import AsyncClient, Engine, Program, programs
from omni.cli.bench import Job, time_jobs, workload


def gated_steer(width: int, seed: int) -> Program:
    vector, probe = np.random.default_rng(seed).normal(size=(2, width))
    return programs.gated_steer(18, vector, probe, probe_layer=10)


async def seconds_for(address: str, jobs: Sequence[Job], given: Sequence[Program | None]) -> float:
    async with AsyncClient(address) as client:
        runs = (
            time_jobs(client, [job], capture=THREE_LAYERS, program=own) for job, own in zip(jobs, given, strict=False)
        )
        return max(await asyncio.gather(*runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with Engine(device="cpu") as engine:
        own = [gated_steer(engine.info().hidden_size, seed) for seed in range(32)]
        variants = {"none": [None] * 32, "the same arrays": own[:1] * 32, "each its own arrays": own}
        for name, count, num_turns in ("uniform", 3, rounds), ("single", 2, 3 * rounds):
            labels, seconds = list(variants)[:count], np.empty((num_turns + 1, count))
            for turn in range(num_turns + 1):  # the first only warms up
                for index in np.roll(range(count), turn):
                    seconds[turn, index] = asyncio.run(
                        seconds_for(engine.address, workload(name), variants[labels[index]])
                    )
            for label, logs in zip(labels[1:], np.log(seconds[1:, 1:] / seconds[1:, :1]).T, strict=True):
                error = logs.std(ddof=1) / np.sqrt(num_turns)
                print(f"{name}, {label}: {np.expm1(logs.mean()):+.1%} (standard error {error:.1%})")


if __name__ == "__main__":
    main()

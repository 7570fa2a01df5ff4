"""What masks cost, and whether a slow compile pauses running requests: `python -m benchmarks.guided_overhead`."""

import argparse
import asyncio
import random
import statistics
import string
import time
from collections.abc import Awaitable
from itertools import pairwise

from omni import AsyncClient, Engine, Guide
from omni.cli.bench import Job, time_jobs, workload
from omni.config import DEFAULT_MODEL

# More items than fit in the workload's tokens, so that every step has masks to compute.
PEOPLE = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 24},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "guest"]},
            "notes": {"type": "string"},
        },
        "required": ["name", "age", "role", "notes"],
    },
}


def slow_guide(num_fields: int) -> Guide:
    """A new one each time, so that no cache has it. Every position of every field needs a mask of its own."""
    classes = ("".join(random.sample(string.ascii_lowercase, 24)) for _ in range(num_fields))
    return Guide(regex=",".join(f"[{letters} ]{{0,100}}" for letters in classes))


async def report_gaps(label: str, client: AsyncClient, event: Awaitable[object]) -> None:
    """The times between a running request's tokens while `event` lasts."""
    info = await client.info()
    async with client.stream([1000], max_tokens=info.max_model_len - 1, ignore_eos=True) as stream:
        await anext(stream)
        times, task = [time.perf_counter()], asyncio.ensure_future(event)
        async for _ in stream:
            times.append(time.perf_counter())
            if task.done():
                break
        await task
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    print(
        f"{label:14} {times[-1] - times[0]:5.1f} s, {len(gaps):4} tokens of a running request: "
        f"median gap {statistics.median(gaps):.0f} ms, longest {max(gaps):.0f} ms",
        flush=True,
    )


async def report_overhead(client: AsyncClient, rounds: int, num_jobs: int | None) -> None:
    vocab_size = (await client.info()).vocab_size
    guides = {"plain": None, "JSON Schema": Guide(json=PEOPLE)}
    times: dict[str, list[float]] = {label: [] for label in guides}
    for guide in guides.values():
        await time_jobs(client, [Job(job.prompt[:16], 2) for job in workload("uniform", vocab_size)[:4]], guide=guide)
    for turn in range(rounds):
        for label in list(guides)[:: -1 if turn % 2 else 1]:
            jobs = workload("uniform", vocab_size)[:num_jobs]
            seconds = await time_jobs(client, jobs, guide=guides[label])
            times[label].append(1000 * seconds / sum(job.max_tokens for job in jobs))
    for label, each in times.items():
        median, spread = statistics.median(each), f"{min(each):.2f} to {max(each):.2f}"
        print(
            f"uniform, {label:12} {median:.2f} ms a token ({spread})  {median / statistics.median(times['plain']):.3f}x"
        )


async def run(address: str, arguments: argparse.Namespace) -> None:
    async with AsyncClient(address) as client:
        await report_gaps("no compile", client, asyncio.sleep(2))
        await report_gaps("first guide", client, client.generate("Hi", max_tokens=1, guide=Guide(choice=["a"])))
        slow = slow_guide(arguments.slow_fields)
        await report_gaps("slow compile", client, client.generate("Hi", max_tokens=1, guide=slow))
        await report_overhead(client, arguments.rounds, arguments.jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, help="only the first few requests of the workload")
    parser.add_argument("--slow-fields", type=int, default=4, help="more makes the slow compile slower")
    arguments = parser.parse_args()
    with Engine(arguments.model) as engine:
        asyncio.run(run(engine.address, arguments))


if __name__ == "__main__":
    main()

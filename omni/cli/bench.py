"""`omni bench`, and the reference workloads: greedy, end-of-sequence ignored, every request submitted at once."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import typer

from omni.cli import options
from omni.client.async_client import AsyncClient
from omni.config import DEFAULT_ADDRESS
from omni.errors import ServerError

NAMES = ("single", "uniform", "mixed", "harvest", "prefix")


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int


def workload(name: str, vocab_size: int = 6000) -> list[Job]:
    """The lengths depend on the name alone. The tokens are new each time, so that no cache is warm."""
    lengths, vocabulary = random.Random(name), range(min(vocab_size, 6000))

    def tokens(count: int) -> list[int]:
        return random.choices(vocabulary[len(vocabulary) // 6 :], k=count)

    shared = tokens(384)
    make_job = {
        "single": lambda: Job(tokens(128), 128),
        "uniform": lambda: Job(tokens(128), 64),
        "mixed": lambda: Job(tokens(lengths.randint(16, 256)), lengths.randint(8, 128)),
        "harvest": lambda: Job(tokens(lengths.randint(32, 512)), 1),
        "prefix": lambda: Job(shared + tokens(16), 16),
    }[name]
    return [make_job() for _ in range(1 if name == "single" else 32)]


async def time_jobs(client: AsyncClient, jobs: Sequence[Job], **options: Any) -> float:
    """Seconds to stream every job to its end. Fails unless every token and row has come."""

    async def consume(job: Job) -> None:
        num_tokens = num_rows = 0
        async for chunk in client.stream(job.prompt, max_tokens=job.max_tokens, ignore_eos=True, **options):
            num_tokens += len(chunk.token_ids)
            num_rows += len(chunk.positions)
        expected_rows = len(job.prompt) + max(job.max_tokens - 1, 0) if options.get("capture") else 0
        if (num_tokens, num_rows) != (job.max_tokens, expected_rows):
            raise ServerError(f"got {num_tokens} tokens and {num_rows} rows, not {job.max_tokens} and {expected_rows}")

    start = time.perf_counter()
    await asyncio.gather(*map(consume, jobs))
    return time.perf_counter() - start


def bench(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(NAMES)}. Default: all.")] = None,
    layers: options.Layers = None,
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each workload; the median is shown.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line a workload.")] = False,
    connect: options.Connect = None,
    keys: options.Keys = None,
    api_key: options.ApiKey = None,
) -> None:
    """Time the reference workloads on a running server."""
    if unknown := set(names or ()) - set(NAMES):
        raise typer.BadParameter(f"workload {min(unknown)!r} is unknown: choose from {', '.join(NAMES)}")
    capture = options.parse_capture(layers)

    async def measure() -> None:
        async with AsyncClient(connect or DEFAULT_ADDRESS, keys=keys, api_key=api_key) as client:
            vocab_size = (await client.info()).vocab_size
            await time_jobs(client, [Job([1] * 16, 4)] * 4, capture=capture)
            for name in names or NAMES:
                times = []
                for _ in range(rounds):
                    jobs = workload(name, vocab_size)
                    times.append(await time_jobs(client, jobs, capture=capture))
                seconds = statistics.median(times)
                read, written = sum(len(job.prompt) for job in jobs), sum(job.max_tokens for job in jobs)
                if as_json:
                    typer.echo(json.dumps({"workload": name, "layers": layers, "seconds": round(seconds, 3)}))
                else:
                    rates = f"{read / seconds:7.0f} prompt tokens/s {written / seconds:7.0f} new tokens/s"
                    typer.echo(f"{name:8} {seconds:7.2f} s {rates}")

    asyncio.run(measure())

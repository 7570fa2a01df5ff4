"""A workload over streaming HTTP against the same over ZMQ, on one server."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Sequence

import aiohttp
import msgspec

from omni import AsyncClient, Engine
from omni.cli.bench import NAMES, Job, time_jobs, workload
from omni.config import DEFAULT_MODEL, ServerConfig
from omni.http.gateway import Gateway


async def time_http(session: aiohttp.ClientSession, jobs: Sequence[Job]) -> float:
    """Seconds to read and parse every event. Fails unless every token has come."""

    async def consume(job: Job) -> None:
        body = {"prompt": job.prompt, "max_tokens": job.max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            events = [msgspec.json.decode(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        assert events[-1]["usage"]["completion_tokens"] == job.max_tokens

    start = time.perf_counter()
    await asyncio.gather(*map(consume, jobs))
    return time.perf_counter() - start


async def compare(address: str, url: str, arguments: argparse.Namespace) -> None:
    async with AsyncClient(address) as client, aiohttp.ClientSession(url) as session:
        vocab_size = (await client.info()).vocab_size
        timers = {"ZMQ": lambda jobs: time_jobs(client, jobs), "HTTP": lambda jobs: time_http(session, jobs)}
        for timer in timers.values():
            await timer([Job([1] * 8, 4)] * 4)
        times: dict[str, list[float]] = {name: [] for name in timers}
        for number in range(arguments.rounds):
            for name in sorted(timers, reverse=number % 2 == 0):
                times[name].append(await timers[name](workload(arguments.workload, vocab_size)))
    for name, each in times.items():
        print(f"{name}: median {statistics.median(each):.3f} s, from {min(each):.3f} to {max(each):.3f}")
    ratio = statistics.median(http / zmq for http, zmq in zip(times["HTTP"], times["ZMQ"], strict=True))
    print(f"HTTP takes {ratio:.3f}x as long, in the median round (target for uniform on a real model: at most 1.05x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--backend", default="native", help="fake shows the gateway's own cost")
    parser.add_argument("--workload", choices=NAMES, default="uniform")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    with (
        Gateway(ServerConfig(port=0, api_key="", log_interval_s=0)) as gateway,
        Engine(arguments.model, backend=arguments.backend) as engine,
    ):
        gateway.connect(engine.address, engine.info())
        asyncio.run(compare(engine.address, gateway.url, arguments))


if __name__ == "__main__":
    main()

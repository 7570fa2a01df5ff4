"""The systems that we are compared with. Each is a context manager that gives a timer for a list of jobs."""

import asyncio
import contextlib
import json
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import openai
import psutil
import torch

from benchmarks.peers.gguf_files import LLAMA_CPP
from benchmarks.servers import BUILD, ROOT
from omni.cli.bench import Job

Timer = Callable[[Sequence[Job]], float]


def llama_cpp(gguf: Path, *flags: str) -> contextlib.AbstractContextManager[Timer]:
    """With one KV cache for all slots: its fastest settings here."""
    command = [LLAMA_CPP / "bin" / "llama-server", "--model", gguf, "--kv-unified"]
    sizes = ["--parallel", 32, "--ctx-size", 20480, "--cache-ram", 0, "--threads", torch.get_num_threads()]
    return _completion_server([*command, *sizes, *flags])


@contextlib.contextmanager
def ik_llama_cpp(gguf: Path) -> Iterator[Timer]:
    """In a process of its own, since it aborts on some batches. Those take for ever, and it is started again."""
    command = [sys.executable, "-m", "benchmarks.peers.ik_llama_cpp", str(gguf), str(torch.get_num_threads())]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((BUILD / "peer.log").open("a"))

        def start() -> Any:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            return stack.enter_context(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))

        def timer(jobs: Sequence[Job]) -> float:
            nonlocal driver
            print(json.dumps(jobs), file=driver.stdin, flush=True)
            for line in driver.stdout:
                with contextlib.suppress(ValueError):  # the library prints too
                    return float(line)
            driver = start()
            return math.inf

        driver = start()
        yield timer


@contextlib.contextmanager
def openvino(gguf: Path) -> Iterator[Timer]:
    """With its prefix cache. It keeps KV in 8 bits, and computes as narrowly as the CPU and the weights allow."""
    os.environ.setdefault("CI", "true")  # which turns its telemetry off
    import openvino as ov
    import openvino_genai as genai

    settings = genai.SchedulerConfig()
    settings.cache_size, settings.max_num_batched_tokens, settings.enable_prefix_caching = 2, 512, True
    pipeline = genai.ContinuousBatchingPipeline(str(gguf), settings, "CPU")

    def timer(jobs: Sequence[Job]) -> float:
        prompts = [ov.Tensor(torch.tensor([job.prompt]).numpy()) for job in jobs]
        configs = [genai.GenerationConfig(max_new_tokens=job.max_tokens, ignore_eos=True) for job in jobs]
        start = time.perf_counter()
        results = pipeline.generate(prompts, configs)
        assert [len(each.m_generation_ids[0]) for each in results] == [job.max_tokens for job in jobs]
        return time.perf_counter() - start

    yield timer


@contextlib.contextmanager
def _completion_server(command: Sequence[Any]) -> Iterator[Timer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    log = BUILD / "peer.log"
    with log.open("a") as output:
        server = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)

    async def complete(jobs: Sequence[Job]) -> float:
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0) as client:
            options = {"model": (await client.models.list()).data[0].id, "extra_body": {"ignore_eos": True}}
            start = time.perf_counter()
            replies = await asyncio.gather(
                *(client.completions.create(**job._asdict(), temperature=0, **options) for job in jobs)
            )
            assert [reply.usage.completion_tokens for reply in replies] == [job.max_tokens for job in jobs]
            return time.perf_counter() - start

    try:
        while True:
            with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
                asyncio.run(complete([Job([1000], 1)]))
                break
            if server.poll() is not None:
                raise RuntimeError(f"{arguments[0]} exited: see {log}")
            time.sleep(1)
        yield lambda jobs: asyncio.run(complete(jobs))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()

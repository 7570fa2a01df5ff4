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
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import openai
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gguf_files import LLAMA_CPP
from omni.checkpoint import Checkpoint
from omni.cli.bench import Job
from omni.config import DEFAULT_MODEL

ROOT = Path(__file__).parent.parent

Timer = Callable[[Sequence[Job]], float]


@contextlib.contextmanager
def transformers_generate(model: str, states: bool = False) -> Iterator[Timer]:
    yield generate_timer(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), states)


def generate_timer(model: Any, states: bool, batch_size: int = 32) -> Timer:
    def timer(jobs: Sequence[Job]) -> float:
        # Work that is all prompt loses less to padding in small batches of like lengths.
        size = min(4, batch_size) if max(job.max_tokens for job in jobs) == 1 else batch_size
        ordered = sorted(jobs, key=lambda job: len(job.prompt))
        start = time.perf_counter()
        for batch in (ordered[first : first + size] for first in range(0, len(jobs), size)):
            prompts = [torch.tensor(job.prompt) for job in batch]
            padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
            count = max(job.max_tokens for job in batch)
            options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
            options |= dict.fromkeys(("output_hidden_states", "return_dict_in_generate"), states)
            model.generate(padded, attention_mask=padded.ne(0).long(), **options)
        return time.perf_counter() - start

    return timer


def llama_cpp(gguf: Path, *flags: str) -> contextlib.AbstractContextManager[Timer]:
    """With one KV cache for all slots: its fastest settings here."""
    command = [LLAMA_CPP / "bin" / "llama-server", "--model", gguf, "--kv-unified"]
    sizes = ["--parallel", 32, "--ctx-size", 20480, "--cache-ram", 0, "--threads", torch.get_num_threads()]
    return _completion_server([*command, *sizes, *flags], {})


@contextlib.contextmanager
def ik_llama_cpp(gguf: Path) -> Iterator[Timer]:
    """In a process of its own, since it aborts on some batches. Those take for ever, and it is started again."""
    command = [sys.executable, "-m", "benchmarks.ik_llama_cpp", str(gguf), str(torch.get_num_threads())]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((ROOT / "build" / "peer.log").open("a"))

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


def sglang(model: str) -> contextlib.AbstractContextManager[Timer]:
    checkpoint = Checkpoint.open(model)
    checkpoint.weight_files()
    command = [ROOT / ".venv-sglang/bin/python", "-m", "sglang.launch_server", "--model-path", checkpoint.folder]
    flags = ["--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32", "--sleep-on-idle"]
    environment = {
        "PYTHONPATH": str(ROOT / "tests/sglang/shims"),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{ROOT}/build/ranks-{os.getpid()}",
    }
    return _completion_server([*command, *flags, "--max-total-tokens", 32768], environment)


@contextlib.contextmanager
def floor(name: str = DEFAULT_MODEL) -> Iterator[Timer]:
    """The longer of two times: the weight products at torch's best float32 rate, or reading the float32 weights once
    a step. It leaves out attention."""
    config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = model.lm_head.weight.numel()
    body = sum(each.numel() for each in model.model.layers.parameters())
    rows, weight = torch.randn(1024, config.hidden_size), torch.randn(config.hidden_size, 2 * config.intermediate_size)
    weights = torch.ones(body + head)

    def fastest(work: Callable[[], object]) -> float:
        return min(timeit.repeat(work, number=1, repeat=8))

    def timer(jobs: Sequence[Job]) -> float:
        seconds_per_product = fastest(lambda: [rows @ weight for _ in range(20)]) / (20 * len(rows) * weight.numel())
        shared = len(os.path.commonprefix([job.prompt for job in jobs]))  # noqa: RUF071
        num_rows = shared + sum(len(job.prompt) - shared + job.max_tokens - 1 for job in jobs)
        products = num_rows * body + sum(job.max_tokens for job in jobs) * head
        return max(products * seconds_per_product, max(job.max_tokens for job in jobs) * fastest(weights.sum))

    yield timer


@contextlib.contextmanager
def _completion_server(command: Sequence[Any], environment: Mapping[str, str]) -> Iterator[Timer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    log = ROOT / "build" / "peer.log"
    log.parent.mkdir(exist_ok=True)
    with log.open("a") as output:
        server = psutil.Popen(arguments, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT)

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
                raise SystemExit(f"{arguments[0]} exited: see {log}")
            time.sleep(1)
        yield lambda jobs: asyncio.run(complete(jobs))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()

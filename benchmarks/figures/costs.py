"""What each feature adds to a batch's time. The batch is short, so that there can be hundreds of rounds."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.reporting import Table, cost, spread
from benchmarks.servers import Bench, over_http
from benchmarks.timing import THREE_LAYERS, in_turns, prompt, time_at
from omni import Capture, Engine, Guide, Lora, Steer, programs
from omni.cli.bench import Job
from omni.config import DEFAULT_MODEL

NUM_REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 8, 16, 8
LONG_TEXT = {
    "type": "string",
    "minLength": 200,
    "maxLength": 400,
}  # most other parts of a schema cost too little to measure


def batch() -> list[Job]:
    return [Job(prompt(PROMPT_TOKENS), NEW_TOKENS) for _ in range(NUM_REQUESTS)]


def random_adapter(rank: int) -> Lora:
    """On every linear layer of every block."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DEFAULT_MODEL))
    shapes = {name: each.weight.shape for name, each in model.named_modules() if name.endswith("_proj")}
    down = {name: np.random.normal(0, 0.01, (rank, inputs)) for name, (_, inputs) in shapes.items()}
    return Lora(down, {name: np.random.normal(0, 0.01, (outputs, rank)) for name, (outputs, _) in shapes.items()})


async def time_http(url: str) -> float:
    async def consume(job: Job) -> None:
        body = job._asdict() | {"temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        assert events[-1]["usage"]["completion_tokens"] == job.max_tokens

    async with aiohttp.ClientSession(url) as session:
        start = time.perf_counter()
        await asyncio.gather(*map(consume, batch()))
        return time.perf_counter() - start


def monitored(folder: str, num_layers: int, width: int) -> Engine:
    probe = Path(folder, "probe.safetensors")  # it scores every row, and flags none
    save_file({"weight": np.zeros(width, np.float32), "bias": np.array(-9.0)}, probe)
    return Engine(device="cpu", monitors=[{"name": str(at), "layer": at, "probe": probe} for at in range(num_layers)])


def measure(bench: Bench) -> Iterator[Table]:
    engine, info = bench.smollm, bench.smollm.info()
    layers, vectors = range(info.num_layers), np.random.default_rng(0).normal(size=(NUM_REQUESTS, 2, info.hidden_size))
    for name in "ab":
        engine.load(name, random_adapter(16))
    gated = [{"program": programs.gated_steer(18, *pair, probe_layer=10)} for pair in vectors]
    options: dict[str, dict[str, Any]] = {
        "": {},
        "Streaming three layers": {"capture": THREE_LAYERS},
        "Streaming all 31 layers": {"capture": Capture("all")},
        "Streaming `z`, `mlp_act` and `attn_out` of one block each": {
            "capture": Capture(["z.2", "mlp_act.15", "attn_out.27"])
        },
        "A steer on each of 30 layers": {"steer": [Steer(layer, vectors[0, 0], 0.01) for layer in layers]},
        "A gated steer, as a program with each request's own arrays": {"each": gated},
        "A JSON Schema, inside a string of bounded length": {"guide": Guide(json=LONG_TEXT)},
        "Two adapters of rank 16 on every linear layer, beside the base model": {
            "each": [{}, {"lora": "a"}, {"lora": "b"}]
        },
    }

    def on(server: Engine, **own: Any) -> float:
        return time_at(server.address, batch(), **own)

    with (
        tempfile.TemporaryDirectory() as folder,
        monitored(folder, info.num_layers, info.hidden_size) as watched,
        over_http(engine) as url,
    ):
        ways = {label: partial(on, engine, **own) for label, own in options.items()}
        ways["A monitor on each of 30 layers"] = partial(on, watched)
        ways["Streaming over HTTP, in place of ZMQ"] = lambda: asyncio.run(time_http(url))
        times = in_turns(ways, 40 * bench.rounds)
    for name in "ab":
        engine.unload(name)
    plain = times.pop("")
    header = [f"feature, on a batch that takes {spread(np.median([plain], axis=1), ' s')}", "added time"]
    yield Table("costs", header, [[label, cost(own, plain)] for label, own in times.items()])

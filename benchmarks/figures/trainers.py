"""What a trainer waits for: a new adapter's first token, and rows from `StateDataset`."""

import json
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench, over_http
from benchmarks.timing import prompt, seconds
from omni import Capture
from omni.config import DEFAULT_MODEL
from omni.data import StateDataset

NUM_PROMPTS, PROMPT_TOKENS = 96, 128


def time_adapters(url: str, load_dir: Path, count: int) -> np.ndarray:
    """As TRL does it: a new folder and a new name each time, and then a request that names it."""

    def post(path: str, **body: object) -> None:
        urllib.request.urlopen(url + path, json.dumps(body).encode()).read()

    def first_token(name: str) -> None:
        post("/v1/load_lora_adapter", lora_name=name, lora_path=name)
        post("/v1/completions", model=name, prompt=prompt(32), max_tokens=1)

    settings = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model, times = get_peft_model(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), settings), []
    for name in map("policy-{}".format, range(1 + count)):
        for weight in filter(lambda each: each.requires_grad, model.parameters()):
            weight.data.normal_(std=0.01)
        model.save_pretrained(load_dir / name)
        times.append(seconds(first_token, name))
        post("/v1/unload_lora_adapter", lora_name=name)
    return np.array(times[1:])


def rows_a_second(address: str) -> float:
    dataset = StateDataset(address, [prompt(PROMPT_TOKENS) for _ in range(NUM_PROMPTS)], Capture([27]), buffer_mb=8)
    counts: list[int] = []
    spent = seconds(counts.extend, (len(each.positions) for each in DataLoader(dataset, None, num_workers=2)))
    return sum(counts) / spent


def measure(bench: Bench) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder, over_http(bench.smollm, load_dir=folder, allow_load=True) as url:
        adapters = time_adapters(url, Path(folder), 3 * bench.rounds)
    rates = np.array([rows_a_second(bench.smollm.address) for _ in range(bench.rounds)])
    rows = [
        ["Loading an adapter of rank 16 over HTTP, and its first token", spread(adapters, " s")],
        ["Rows of layer 27 a second, from `StateDataset` with two workers", spread(rates)],
    ]
    yield Table("trainers", ["measure", "result"], rows)

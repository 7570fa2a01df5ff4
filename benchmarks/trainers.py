"""What a trainer waits for: a new adapter's first token, and rows from `StateDataset` against the server's own rate."""

import argparse
import json
import statistics
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from omni import Capture, Client
from omni.config import DEFAULT_MODEL
from omni.data import StateDataset
from tests.servers import launch

PROMPT_TOKENS, TOP_K = 128, 32


def time_adapters(url: str, load_dir: Path, rounds: int) -> list[float]:
    """As TRL does it: a new folder and a new name each time, and then a request that names it."""

    def post(path: str, **body: object) -> None:
        urllib.request.urlopen(url + path, json.dumps(body).encode()).read()

    settings = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model, seconds = get_peft_model(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), settings), []
    post("/v1/completions", prompt="A server's first request of any kind has its cache's pages to touch.")
    for name in map("policy-{}".format, range(rounds)):
        for weight in filter(lambda each: each.requires_grad, model.parameters()):
            weight.data.normal_(std=0.01)
        model.save_pretrained(load_dir / name)
        start = time.perf_counter()
        post("/v1/load_lora_adapter", lora_name=name, lora_path=name)
        post("/v1/completions", model=name, prompt=list(range(1000, 1032)), max_tokens=1)
        seconds.append(time.perf_counter() - start)
        post("/v1/unload_lora_adapter", lora_name=name)
    return seconds


def autoencoder_step(width: int, num_features: int) -> Callable[[torch.Tensor], float]:
    """Of a TopK autoencoder, under Adam. It gives the share of the batch's variance that is left unexplained."""
    decoder = torch.nn.functional.normalize(torch.randn(num_features, width)).requires_grad_()
    encoder = decoder.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([encoder, decoder], 2e-3)

    def step(rows: torch.Tensor) -> float:
        rows = (rows - rows.mean(dim=0)) / rows.std()
        values, features = (rows @ encoder.detach().T).topk(TOP_K, sorted=False)
        mix = partial(torch.nn.functional.embedding_bag, features, mode="sum")
        rebuilt = mix(decoder, per_sample_weights=values.requires_grad_())
        loss = (rebuilt - rows).square().sum() / rows.square().sum()
        optimizer.zero_grad()
        loss.backward()
        mix(encoder, per_sample_weights=values.grad).backward(rows)  # the encoder's gradient, over active features only
        optimizer.step()
        return loss.item()

    return step


def time_rows(client: Client, address: str, arguments: argparse.Namespace) -> dict[str, list[float]]:
    token_ids = [each for topic in topics.values() for each in client.tokenize(topic[:8000])]
    starts = range(0, arguments.prompts * PROMPT_TOKENS, PROMPT_TOKENS)
    prompts, capture = [token_ids[at : at + PROMPT_TOKENS] for at in starts], Capture([arguments.layer])

    def alone(salt: str) -> int:
        return sum(
            len(each.positions) - 1 for each in client.map(prompts, max_tokens=0, capture=capture, cache_salt=salt)
        )

    def loading(salt: str, train: Callable[[torch.Tensor], float] = len) -> int:
        dataset = StateDataset(address, prompts, capture, buffer_mb=8, skip_tokens=1, cache_salt=salt)
        loader = DataLoader(dataset, batch_size=None, num_workers=2)
        counts, losses = zip(
            *((len(each.positions), train(each.hidden[arguments.layer])) for each in loader), strict=True
        )
        if train is not len:
            print(f"the autoencoder's loss went from {losses[0]:.2f} to {min(losses):.2f}")
        return sum(counts)

    def training(salt: str) -> int:
        return loading(salt, autoencoder_step(client.info().hidden_size, arguments.features))

    rates: dict[str, list[float]] = {}
    for _ in range(arguments.rounds):
        for name, run in {"the server alone": alone, "two workers": loading, "and an autoencoder": training}.items():
            start = time.perf_counter()
            rates.setdefault(name, []).append(run(uuid.uuid4().hex) / (time.perf_counter() - start))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=384)
    parser.add_argument("--layer", type=int, default=27)
    parser.add_argument("--features", type=int, default=2304)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the server has the same cores
    with (
        tempfile.TemporaryDirectory() as folder,
        launch("--device", "cpu", "--allow-load", "--load-dir", folder, "--log-interval-s", 0) as server,
        Client(server.address) as client,
    ):
        first, *later = time_adapters(server.url, Path(folder), 4 * arguments.rounds)
        spread = f"{statistics.median(later):.3f} s ({min(later):.3f}-{max(later):.3f})"
        print(f"a rank-16 adapter and its first token: {first:.3f} s at first, and then {spread}", flush=True)
        rates = time_rows(client, server.address, arguments)
    for name, own in rates.items():
        shares = [rate / alone for rate, alone in zip(own, rates["the server alone"], strict=True)]
        share = f"{statistics.median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})"
        print(f"{name}: {statistics.median(own):.0f} rows a second, {share} of the server's own rate")


if __name__ == "__main__":
    main()

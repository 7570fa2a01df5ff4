"""What `uniform` costs when a third of its requests use one adapter, and a third another."""

import argparse
import asyncio
import statistics

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.ours import THREE_LAYERS
from omni import AsyncClient, Engine, Lora
from omni.cli.bench import time_jobs, workload
from omni.config import DEFAULT_MODEL


def random_adapter(rank: int) -> Lora:
    """On every linear layer of every block."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DEFAULT_MODEL))
    shapes = {name: each.weight.shape for name, each in model.named_modules() if name.endswith("_proj")}
    down = {name: np.random.normal(0, 0.01, (rank, inputs)) for name, (_, inputs) in shapes.items()}
    return Lora(down, {name: np.random.normal(0, 0.01, (outputs, rank)) for name, (outputs, _) in shapes.items()})


async def seconds(address: str, names: list[str | None]) -> float:
    jobs = workload("uniform")
    async with AsyncClient(address) as client:
        parts = (
            time_jobs(client, [job], capture=THREE_LAYERS, lora=names[index % 3]) for index, job in enumerate(jobs)
        )
        return max(await asyncio.gather(*parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with Engine(device="cpu", allow_load=True) as engine:
        for name in "ab":
            engine.load(name, random_adapter(arguments.rank))
        mixes: list[list[str | None]] = [[None] * 3, [None, "a", "b"]]
        times = [[asyncio.run(seconds(engine.address, mix)) for mix in mixes] for _ in range(arguments.rounds)]
    costs = [adapted / plain - 1 for plain, adapted in times]
    print(f"rank {arguments.rank}: {statistics.median(costs):+.1%} ({min(costs):+.1%} to {max(costs):+.1%})")


if __name__ == "__main__":
    main()

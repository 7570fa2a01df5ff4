"""CPU time a token, in all the server's processes and in its client, on a Llama of almost no arithmetic."""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
}
PROMPT_TOKENS, NEW_TOKENS = 8, 128


def measure(folder: str, num_requests: int) -> None:
    """For each line of input, print the server's and the client's microseconds. It uses only released names."""
    from omni import AsyncClient, Capture, Engine

    async def read_one(client: AsyncClient) -> None:
        prompt, num_rows = random.choices(range(256), k=PROMPT_TOKENS), 0
        async for chunk in client.stream(
            prompt, max_tokens=NEW_TOKENS, ignore_eos=True, capture=Capture([0, 1, "final"])
        ):
            num_rows += len(chunk.hidden[1])
        if num_rows != PROMPT_TOKENS + NEW_TOKENS - 1:
            raise RuntimeError(f"a request got {num_rows} rows")

    async def read_all(address: str) -> None:
        async with AsyncClient(address) as client:
            await asyncio.gather(*(read_one(client) for _ in range(num_requests)))

    settings = {"max_num_seqs": num_requests, "kv_cache_tokens": 256 * num_requests, "max_num_batched_tokens": 2048}
    with Engine(folder, device="cpu", load_format="dummy", **settings) as engine:
        server = psutil.Process(engine.pid)

        def seconds_spent() -> np.ndarray:
            processes = [server, *server.children(recursive=True)]
            return np.array([sum(sum(each.cpu_times()[:2]) for each in processes), time.process_time()])

        for _ in sys.stdin:
            before = seconds_spent()
            asyncio.run(read_all(engine.address))
            spent = seconds_spent() - before
            print(*(1e6 * spent / (num_requests * NEW_TOKENS)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of this project, to alternate with")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, arguments.requests)
        return
    trees = [Path(__file__).parent.parent, *([arguments.against.resolve()] if arguments.against else [])]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA))
        command = [sys.executable, __file__, "--measure", folder, "--requests", str(arguments.requests)]
        workers = [
            # One thread, so that a second one's spinning is not counted.
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tree, env=env)
            for tree in trees
            for env in [os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}]
        ]

        def one_round(worker: subprocess.Popen[str]) -> list[float]:
            assert worker.stdin is not None and worker.stdout is not None
            print(file=worker.stdin, flush=True)
            return list(map(float, worker.stdout.readline().split()))

        times = np.array([list(map(one_round, workers)) for _ in range(1 + arguments.rounds)])[1:]
        for worker in workers:
            worker.communicate()
    for tree, (server, client) in zip(trees, np.median(times, axis=0), strict=True):
        print(f"{tree}: {server:.1f} us a token in the server, {client:.1f} in the client")
    if arguments.against:
        server, client = np.median(times[:, 0] / times[:, 1], axis=0)
        print(f"the server takes {server:.0%} of the other's time, and the client {client:.0%}")


if __name__ == "__main__":
    main()

"""Times one engine for `gpu-report`: NAME FOLDER DEVICE ROUNDS COUNT..., and writes FOLDER/NAME.json as it goes.

A peer runs in its own environment, so only our own part imports omni.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

PROMPT_TOKENS = NEW_TOKENS = 128
MAX_REQUESTS, MAX_LENGTH = 256, 2048

Generate = Callable[[list[list[int]]], None]
Started = tuple[dict[str, Any], dict[str, Generate]]  # what the engine says of itself, and each way to run it


def check_lengths(replies: list[list[int]]) -> None:
    if any(len(reply) != NEW_TOKENS for reply in replies):
        raise RuntimeError("a reply was cut short")


@contextmanager
def omni(folder: Path, device: str) -> Iterator[Started]:
    from omni import AsyncClient, Capture, Engine
    from omni.cli.bench import Job, time_jobs

    async def stream(prompts: list[list[int]], capture: Capture | None) -> None:
        async with AsyncClient(engine.address) as client:
            await time_jobs(client, [Job(prompt, NEW_TOKENS) for prompt in prompts], capture=capture)

    sizes = {"max_model_len": MAX_LENGTH, "max_num_seqs": MAX_REQUESTS}
    with Engine(folder, load_format="dummy", device=device, **sizes) as engine:
        info = engine.info()
        layers = Capture([1, info.num_layers // 2, info.num_layers - 1], dtype=info.dtype)
        yield (
            {name: getattr(info, name) for name in ("dtype", "kernels", "replayed_sizes", "fallbacks")},
            {
                "bare": lambda prompts: asyncio.run(stream(prompts, None)),
                "three layers": lambda prompts: asyncio.run(stream(prompts, layers)),
            },
        )


@contextmanager
def sglang(folder: Path, device: str) -> Iterator[Started]:
    from sglang import Engine

    def generate(prompts: list[list[int]]) -> None:
        options = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        check_lengths([each["output_ids"] for each in engine.generate(input_ids=prompts, sampling_params=options)])

    sizes = {"context_length": MAX_LENGTH, "max_running_requests": MAX_REQUESTS}
    engine = Engine(model_path=str(folder), load_format="dummy", skip_tokenizer_init=True, device=device, **sizes)
    try:
        yield {"version": version("sglang")}, {"bare": generate}
    finally:
        engine.shutdown()


@contextmanager
def vllm(folder: Path, _device: str) -> Iterator[Started]:
    from vllm import LLM, SamplingParams

    def generate(prompts: list[list[int]]) -> None:
        options = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, detokenize=False)
        replies = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
        check_lengths([each.outputs[0].token_ids for each in replies])

    sizes = {"max_model_len": MAX_LENGTH, "max_num_seqs": MAX_REQUESTS}
    engine = LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, **sizes)
    yield {"version": version("vllm")}, {"bare": generate}


def tokens_per_second(generate: Generate, count: int, vocab_size: int) -> float:
    """The prompts are new each time, so that no cache is warm."""
    prompts = [random.choices(range(vocab_size), k=PROMPT_TOKENS) for _ in range(count)]
    start = time.perf_counter()
    generate(prompts)
    return count * NEW_TOKENS / (time.perf_counter() - start)


def main(name: str, path: str, device: str, rounds: str, *counts: str) -> None:
    folder, start = Path(path), time.perf_counter()
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    with {"omni": omni, "sglang": sglang, "vllm": vllm}[name](folder, device) as (about, ways):
        rates: dict[str, dict[str, float]] = {}
        about |= {"start_up_s": round(time.perf_counter() - start, 1), "tokens_per_s": rates}
        for count in counts:
            # The ways take turns, and the first round only warms up.
            _, *timed = [
                [tokens_per_second(each, int(count), vocab_size) for each in ways.values()]
                for _ in range(1 + int(rounds))
            ]
            rates[count] = dict(zip(ways, map(statistics.median, zip(*timed, strict=True)), strict=True))
            (folder / f"{name}.json").write_text(json.dumps(about))


if __name__ == "__main__":
    main(*sys.argv[1:])

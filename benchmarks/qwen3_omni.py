"""Qwen3-Omni at tiny random weights: 8 concurrent requests, against transformers in turn and as one batch."""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import transformers

from omni.pipeline import Pipeline
from tests.qwen3_omni.checkpoint import save_tiny_omni
from tests.qwen3_omni.reference import OmniReference, turn
from tests.qwen3_omni.shipped import shipped_stages

TOPICS = ["rain", "the sea", "a long walk", "fresh bread", "the night sky", "old maps", "bees", "a slow train"]
CHATS = [[turn("user", f"Tell me something about {topic}.")] for topic in TOPICS]


def compare(pipeline: Pipeline, reference: OmniReference, arguments: argparse.Namespace) -> None:
    tokens, frames = arguments.tokens, arguments.frames
    first_audio: list[float] = []

    def listen(chat: Any) -> int:
        start, sizes = time.perf_counter(), []
        for chunk in pipeline.stream(chat, max_tokens=tokens, cache_salt=uuid4().hex):  # no help from the cache
            if "audio" in chunk.data:
                if not sizes:
                    first_audio.append(time.perf_counter() - start)
                sizes.append(len(chunk.data["audio"]))
        return sum(sizes)

    def concurrent() -> int:
        with ThreadPoolExecutor(len(CHATS)) as threads:
            return sum(threads.map(listen, CHATS))

    def in_turn() -> int:
        return sum(reference.generate(reference.inputs(chat), tokens, frames)[1].numel() for chat in CHATS)

    def batched() -> int:
        return sum(map(len, reference.generate(reference.inputs(*CHATS), tokens, frames)[1]))

    variants: dict[str, Callable[[], int]] = {
        "omni, concurrent": concurrent,
        "transformers, in turn": in_turn,
        "transformers, batched": batched,
    }
    concurrent()
    batched()
    first_audio.clear()
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    samples = {}
    for _ in range(arguments.rounds):
        for name, run in variants.items():
            start = time.perf_counter()
            samples[name] = run()
            seconds[name].append(time.perf_counter() - start)
        print("round:", *(f"{times[-1]:.2f} s" for times in seconds.values()), flush=True)

    ours = statistics.median(seconds["omni, concurrent"])
    print(f"{len(CHATS)} requests of up to {tokens} tokens and {frames} frames; medians of {arguments.rounds} rounds")
    for name, times in seconds.items():
        median = statistics.median(times)
        spread = f"({min(times):.2f} to {max(times):.2f})"
        print(f"{name:22} {median:6.2f} s {spread} {median / ours:5.1f}x {samples[name]:9} samples")
    print(f"omni's first audio: {1000 * statistics.median(first_audio):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--frames", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1, help="torch's threads for transformers")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Passing `repetition_penalty`")
    with tempfile.TemporaryDirectory() as name:
        folder = save_tiny_omni(Path(name))
        stages = shipped_stages(folder, talker={"voice": {"temperature": 0, "max_frames": arguments.frames}})
        with Pipeline(stages) as pipeline:
            compare(pipeline, OmniReference(folder), arguments)


if __name__ == "__main__":
    main()

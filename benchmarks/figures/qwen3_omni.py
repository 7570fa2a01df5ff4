"""Qwen3-Omni at tiny random weights: 8 concurrent requests, against transformers in turn and as one batch."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from uuid import uuid4

from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
from omni.pipeline import Pipeline
from tests.qwen3_omni.checkpoint import save_tiny_omni
from tests.qwen3_omni.reference import OmniReference, turn
from tests.qwen3_omni.shipped import shipped_stages

TOPICS = ["rain", "the sea", "a long walk", "fresh bread", "the night sky", "old maps", "bees", "a slow train"]
CHATS = [[turn("user", f"Tell me something about {topic}.")] for topic in TOPICS]
NUM_TOKENS, NUM_FRAMES = 16, 32


def measure(bench: Bench) -> Iterator[Table]:
    def at_once() -> None:
        with ThreadPoolExecutor(len(CHATS)) as threads:
            list(threads.map(partial(pipeline.generate, max_tokens=NUM_TOKENS, cache_salt=uuid4().hex), CHATS))

    def by_transformers(size: int) -> None:
        for first in range(0, len(CHATS), size):
            reference.generate(reference.inputs(*CHATS[first : first + size]), NUM_TOKENS, NUM_FRAMES)

    with tempfile.TemporaryDirectory() as name:
        reference = OmniReference(folder := save_tiny_omni(Path(name)))
        stages = shipped_stages(folder, talker={"voice": {"temperature": 0, "max_frames": NUM_FRAMES}})
        ways = {
            "omni-serve": partial(seconds, at_once),
            "transformers, in turn": partial(seconds, by_transformers, 1),
            "transformers, as one batch": partial(seconds, by_transformers, len(CHATS)),
        }
        with Pipeline(stages) as pipeline:
            times = in_turns(ways, bench.rounds)
    yield Table("qwen3_omni", ["system", "eight requests"], [[name, spread(own, " s")] for name, own in times.items()])

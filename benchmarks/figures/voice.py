"""A voice pipeline's first audio, against running its stages in turn; and what a hop between stages costs."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np

from benchmarks.reporting import Table, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
from omni import Client
from omni.media.audio_streams import AudioEncoder
from omni.pipeline import Chunk, Pipeline, Request, Stage

QUESTION = "Tell me about the ocean."
NEW_TOKENS = 96
NUM_HOPS = 4
WIDTH = 576


class Ticks(Stage):
    """Three layers of one row a chunk, at about a model's pace."""

    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        hidden: dict[int | str, np.ndarray] = {layer: np.ones((1, WIDTH), np.float32) for layer in (2, 15, 27)}
        for position in range(request.options.max_tokens):
            await asyncio.sleep(0.01)
            chunk = Chunk(text="a", token_ids=[1], positions=np.array([position]), hidden=hidden)
            yield chunk.with_data(made_at=time.monotonic())


class Relay(Stage):
    async def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        async for chunk in chunks:
            yield chunk


def hop_ms(rounds: int) -> np.ndarray:
    names = ["ticks", *(f"relay{number}" for number in range(NUM_HOPS))]
    stages = [{"name": name, "type": f"{__name__}.{name.rstrip('0123456789').title()}"} for name in names]

    def delay(num_hops: int) -> float:
        stream = pipeline.stream("", max_tokens=60, stages=names[: num_hops + 1])
        return np.median([time.monotonic() - chunk.data["made_at"][0] for chunk in stream if chunk.data])

    with Pipeline(stages) as pipeline:
        direct, relayed = in_turns({count: partial(delay, count) for count in (0, NUM_HOPS)}, rounds).values()
    return 1000 * (relayed - direct) / NUM_HOPS


def spoken_question(voice: Client) -> list[dict[str, Any]]:
    spoken = voice.generate(QUESTION, stages=["voice"])
    recording = AudioEncoder("wav").push(spoken.data["audio"], spoken.sample_rate, last=True)
    return [{"role": "user", "content": [{"type": "audio", "audio": recording}]}]


def first_audio(voice: Client, question: list[dict[str, Any]]) -> float:
    """The answer is heard to its end, so that it takes no core from the next."""
    start, chunks = time.perf_counter(), voice.stream(question, max_tokens=NEW_TOKENS, cache_salt=uuid4().hex)
    return min(time.perf_counter() - start for chunk in chunks if len(chunk.data["audio"]))


def stage_by_stage(voice: Client, question: list[dict[str, Any]]) -> None:
    heard = [{"role": "user", "content": voice.generate(question, stages=["ears"], cache_salt=uuid4().hex).text}]
    answer = voice.generate(heard, stages=["thinker"], max_tokens=NEW_TOKENS, cache_salt=uuid4().hex)
    voice.generate(answer.text, stages=["voice"])


def measure(bench: Bench) -> Iterator[Table]:
    voice, question = bench.voice, spoken_question(bench.voice)
    ways = {
        f"From a spoken question to the first audio of an answer of {NEW_TOKENS} tokens": partial(
            first_audio, voice, question
        ),
        "The same with each stage run to its end in turn": partial(seconds, stage_by_stage, voice, question),
    }
    rows = [[label, spread(own, " s")] for label, own in in_turns(ways, bench.rounds).items()]
    yield Table(
        "voice", ["measure", "time"], [*rows, ["A chunk's hop between two stages", spread(hop_ms(bench.rounds), " ms")]]
    )

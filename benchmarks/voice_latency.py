"""A voice pipeline's first audio, against running its stages in turn; and what a hop between stages costs."""

import argparse
import asyncio
import statistics
import time
from collections.abc import AsyncIterator
from itertools import pairwise

import numpy as np

from omni.media.audio_streams import AudioEncoder
from omni.pipeline import Chunk, Pipeline, Request, Stage

QUESTION = "Tell me about the ocean."
NUM_SENTENCES = 5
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


def measure_hops(rounds: int, num_chunks: int) -> None:
    names = ["ticks", *(f"relay{number}" for number in range(NUM_HOPS))]
    stages = [{"name": name, "type": f"benchmarks.voice_latency.{name.rstrip('0123456789').title()}"} for name in names]
    delays: dict[int, list[float]] = {0: [], NUM_HOPS: []}
    with Pipeline(stages) as pipeline:
        pipeline.generate("", max_tokens=2)
        for _ in range(rounds):
            for hops, times in delays.items():
                stream = pipeline.stream("", max_tokens=num_chunks, stages=names[: hops + 1])
                times += [1000 * (time.monotonic() - chunk.data["made_at"][0]) for chunk in stream if chunk.data]
    direct, relayed = map(statistics.median, delays.values())
    print(f"a chunk reaches the client in {direct:.2f} ms, and in {relayed:.2f} ms through {NUM_HOPS} more stages")
    print(f"a hop adds {(relayed - direct) / NUM_HOPS:.2f} ms")


def measure_first_audio(config: str, rounds: int, num_sentences: int) -> None:
    with Pipeline.from_config(config) as pipeline:
        ears, thinker, voice = ([name] for name in pipeline.info().stages)
        spoken = pipeline.generate(QUESTION, stages=voice)
        recording = AudioEncoder("wav").push(spoken.data["audio"], spoken.sample_rate, last=True)
        question = [{"role": "user", "content": [{"type": "audio", "audio": recording}]}]
        max_tokens = _tokens_in_sentences(pipeline, question, num_sentences)
        firsts, in_turn = [], []
        for number in range(rounds):  # each salt keeps a run from the prefix cache
            marks, salt = [time.perf_counter()], f"in turn {number}"
            heard = [{"role": "user", "content": pipeline.generate(question, stages=ears, cache_salt=salt).text}]
            marks.append(time.perf_counter())
            answer = pipeline.generate(heard, stages=thinker, max_tokens=max_tokens, cache_salt=salt)
            marks.append(time.perf_counter())
            pipeline.generate(answer.text, stages=voice)
            marks.append(start := time.perf_counter())
            in_turn.append([later - earlier for earlier, later in pairwise(marks)])
            stream = pipeline.stream(question, max_tokens=max_tokens, cache_salt=f"streamed {number}")
            firsts.append(min(time.perf_counter() - start for chunk in stream if len(chunk.data["audio"])))
    first, total = statistics.median(firsts), statistics.median(map(sum, in_turn))
    parts = ", ".join(f"{seconds:.2f}" for seconds in np.median(in_turn, axis=0))
    print(f"an answer of {num_sentences} sentences and {max_tokens} tokens: {answer.text!r}")
    print(f"in turn {total:.2f} s ({parts}); first audio {first:.2f} s; ratio {first / total:.2f}")


def _tokens_in_sentences(pipeline: Pipeline, question: list[dict], num_sentences: int) -> int:
    num_tokens = 0
    for chunk in pipeline.stream(question, max_tokens=512, modalities=["text"]):
        num_tokens += len(chunk.token_ids)
        num_sentences -= chunk.text.endswith((".", "!", "?"))
        if not num_sentences:
            return num_tokens
    raise SystemExit(f"the model's answer is {num_sentences} sentences short: lower --sentences")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--config", default="configs/voice.yaml", help="Transcribe, Generate and Speak, in order.")
    parser.add_argument("--sentences", type=int, default=NUM_SENTENCES)
    parser.add_argument("--chunks", type=int, default=100, help="Chunks in each round of hops.")
    arguments = parser.parse_args()
    measure_hops(arguments.rounds, arguments.chunks)
    measure_first_audio(arguments.config, arguments.rounds, arguments.sentences)


if __name__ == "__main__":
    main()

"""A reranker, an embedder and a classifier on 256 texts, in turns with sentence-transformers."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from omni import Engine

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORD_COUNTS = {"sentences": (5, 25), "passages": (30, 110)}
NUM_TEXTS = 256


def texts_of(least: int, most: int) -> list[str]:
    """Runs of this project's own manual."""
    words = [
        word for word in (Path(__file__).parents[1] / "docs/architecture.md").read_text().split() if word.isalpha()
    ]
    rng = random.Random(0)
    starts = [rng.randrange(len(words) - most) for _ in range(NUM_TEXTS)]
    return [" ".join(words[start : start + rng.randint(least, most)]) for start in starts]


def timed(run: Callable[[], Any]) -> tuple[float, np.ndarray]:
    time.sleep(0.3)  # until the other side's threads have stopped spinning
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, np.reshape(result, (NUM_TEXTS, -1))


def compare(name: str, rounds: int, dtype: str) -> None:
    with Engine(name, device="cpu", dtype=dtype) as engine:
        if name == EMBEDDER:
            ours, theirs = engine.embed, SentenceTransformer(name, device="cpu").encode
        else:
            ours, theirs = partial(engine.classify, activation=False), CrossEncoder(name, device="cpu").predict
        for kind, counts in WORD_COUNTS.items():
            items: list[Any] = texts_of(*counts)
            if name != EMBEDDER:  # a CrossEncoder takes only pairs
                items = [("How is a request scheduled?", text) for text in items]
            runs = [[timed(partial(run, items)) for run in (ours, theirs)] for _ in range(1 + rounds)][1:]
            own, other = (statistics.median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
            error = np.abs(runs[0][0][1] - runs[0][1][1]).max()
            print(f"{name}, {kind}: {own:.2f} s against {other:.2f} s, {other / own:.2f}x; they differ by {error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[RERANKER, EMBEDDER, CLASSIFIER])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="Ours. Theirs stays float32.")
    arguments = parser.parse_args()
    for name in arguments.models:
        compare(name, arguments.rounds, arguments.dtype)


if __name__ == "__main__":
    main()

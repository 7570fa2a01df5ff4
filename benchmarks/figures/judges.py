"""A reranker, an embedder and a classifier, in turns with sentence-transformers."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.reporting import Table, ratio, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
from omni import Engine

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NUM_TEXTS, FEWEST_WORDS, MOST_WORDS = 128, 5, 110


def texts() -> list[str]:
    """Runs of Python's own documentation."""
    words, rng = [word for word in topics["types"].split() if word.isalpha()], random.Random(0)
    starts = [rng.randrange(len(words) - MOST_WORDS) for _ in range(NUM_TEXTS)]
    return [" ".join(words[start : start + rng.randint(FEWEST_WORDS, MOST_WORDS)]) for start in starts]


def compare(name: str, rounds: int) -> list[str]:
    def timed(run: Callable[[Any], Any]) -> float:
        time.sleep(0.3)  # until the other side's threads have stopped spinning
        return seconds(run, items)

    with Engine(name, device="cpu") as engine:
        if name == EMBEDDER:
            sides, items = (engine.embed, SentenceTransformer(name, device="cpu").encode), texts()
        else:
            sides = partial(engine.classify, activation=False), CrossEncoder(name, device="cpu").predict
            items = [("What is a sequence?", text) for text in texts()]  # a CrossEncoder takes only pairs
        np.testing.assert_allclose(*(np.ravel(run(items[:8])) for run in sides), atol=1e-4)
        ours, theirs = in_turns({run: partial(timed, run) for run in sides}, rounds, warm_up=False).values()
    return [Path(name).name, spread(ours, " s"), ratio(theirs, ours)]


def measure(bench: Bench) -> Iterator[Table]:
    rows = [compare(name, bench.rounds) for name in (RERANKER, EMBEDDER, CLASSIFIER)]
    yield Table("judges", [f"{NUM_TEXTS} texts", "ours", "our speed over sentence-transformers'"], rows)

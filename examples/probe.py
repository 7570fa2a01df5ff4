"""Harvest states, fit a linear probe for sentiment, then score other clients' requests as they run.

python examples/probe.py [--connect ADDRESS]    # that server needs --allow-watch
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from reviews import PAIRS

from omni import Capture, Client, Engine, load_states

LAYER = 22
NUM_TRAINING_PAIRS = 16


def labelled(pairs: list[tuple[str, str]]) -> tuple[list[str], np.ndarray]:
    return [f"{review} Overall it was" for pair in pairs for review in pair], np.tile([1, -1], len(pairs))


def harvest(address: str, texts: list[str]) -> np.ndarray:
    """Each text's state at its last token."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "reviews.jsonl"), Path(folder, "states")
        source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        flags = ["--out", str(out), "--layers", str(LAYER), "--positions", "last_prompt", "--connect", address]
        subprocess.run([sys.executable, "-m", "omni", "harvest", str(source), *flags], check=True)
        return np.concatenate([result.hidden[LAYER] for result in load_states(out)])


def fit(states: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Ridge regression, in the form that suits fewer examples than dimensions."""
    mean = states.mean(axis=0)
    gram = (states - mean) @ (states - mean).T
    weights = (states - mean).T @ np.linalg.solve(gram + gram.diagonal().mean() * np.eye(len(gram)), labels)
    return weights, -mean @ weights


def main(address: str) -> None:
    texts, labels = labelled(PAIRS[:NUM_TRAINING_PAIRS])
    weights, bias = fit(harvest(address, texts), labels)

    # The server applies the probe, so one number a request crosses the wire.
    probe = Capture([LAYER], positions="last_prompt", project=weights[:, None])
    texts, labels = labelled(PAIRS[NUM_TRAINING_PAIRS:])
    scores: dict[str, float] = {}
    with Client(address) as monitor, monitor.watch(probe, lossless=True, topic="reviews") as chunks:
        with Client(address) as application:  # it asks for no states, and knows nothing of the probe
            request_ids = [result.request_id for result in application.map(texts, max_tokens=1, topic="reviews")]
        while len(scores) < len(texts):
            chunk = next(chunks)
            if len(chunk.positions):
                scores[chunk.request_id] = chunk.hidden[LAYER].item() + bias

    in_order = [scores[request_id] for request_id in request_ids]
    for score, text in zip(in_order, texts, strict=True):
        print(f"{score:+.2f}  {text}")
    print(f"held-out accuracy: {np.sum(np.sign(in_order) == labels)} of {len(labels)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", help="a running server of SmolLM2-135M-Instruct; default: start one")
    if address := parser.parse_args().connect:
        main(address)
    else:
        with Engine(allow_watch=True) as engine:
            main(engine.address)

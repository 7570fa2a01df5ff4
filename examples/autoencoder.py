"""Train a small TopK autoencoder on a harvest, load it into the server, and read its features as the model writes.

python examples/autoencoder.py [--connect ADDRESS] [--plot FILE]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from reviews import PAIRS

from omni import Capture, Client, Engine, Features, load_states

SITE, NUM_FEATURES, TOP_K = "mlp_out.20", 64, 4
PROMPT = "The hotel was dirty and the staff were rude, but the food was"


def harvest(address: str) -> tuple[np.ndarray, list[int]]:
    """Each token's state and id. A text's first position is left out: its state is many times as long as the others."""
    with tempfile.TemporaryDirectory() as folder:
        corpus, out = Path(folder, "reviews.txt"), Path(folder, "states")
        corpus.write_text("\n".join(review for pair in PAIRS for review in pair))
        command = ["omni", "harvest", corpus, "--out", out, "--layers", SITE, "--connect", address]
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
        rows = load_states(out)[:]
    return np.concatenate([row.hidden[SITE][1:] for row in rows]), [
        at for row in rows for at in row.prompt_token_ids[1:]
    ]


def train(states: np.ndarray, steps: int, count: int = NUM_FEATURES, top_k: int = TOP_K) -> tuple[Features, np.ndarray]:
    """The autoencoder, and its features on the states."""
    torch.manual_seed(0)
    mean, spread = states.mean(axis=0), float(states.std())
    rows = torch.from_numpy((states - mean) / spread)
    decoder = torch.nn.functional.normalize(torch.randn(count, rows.shape[1])).requires_grad_()
    encoder = decoder.detach().T.clone().requires_grad_()
    optimizer = torch.optim.Adam([encoder, decoder], 3e-3)
    for _ in range(steps):
        top = (rows @ encoder).topk(top_k)
        active = torch.zeros(len(rows), count).scatter(1, top.indices, top.values.relu())
        loss = (active @ decoder - rows).square().sum() / rows.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"It explains {1 - loss.item():.0%} of the variance of the {len(rows)} states that it was trained on.")
    weights = encoder.detach().numpy() / spread
    features = Features(weights, -mean @ weights, top_k=top_k, decoder=decoder * spread, decoder_bias=mean)
    return features, active.detach().numpy()


def main(client: Client, address: str, plot: str, steps: int) -> None:
    states, token_ids = harvest(address)
    features, active = train(states, steps)
    client.load("reviews", features)

    def spell(ids: list[int]) -> list[str]:
        return [each.decode(errors="replace") for each in client.token_bytes(ids)]

    def favourites(feature: int) -> str:
        top = spell([token_ids[at] for at in active[:, feature].argsort()[::-1][:4]])
        return " | ".join(dict.fromkeys(map(str.strip, top)))

    tokens, columns = [], []
    for chunk in client.stream(PROMPT, max_tokens=8, capture=Capture(SITE, features="reviews", top_k=TOP_K)):
        tokens += spell((chunk.prompt_token_ids or []) + chunk.token_ids)
        for position, row in zip(chunk.positions, chunk.hidden[SITE], strict=True):
            ids, values = row[:TOP_K].astype(int), row[TOP_K:]
            if position:
                print(
                    f"{tokens[position]!r:12} feature {ids[0]:3} at {values[0]:4.1f}, which likes {favourites(ids[0])}"
                )
                columns.append(np.bincount(ids, values, NUM_FEATURES))
    shown = list(dict.fromkeys(np.argmax(columns, axis=1)))
    figure, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    figure.colorbar(axes.imshow(np.array(columns).T[shown], cmap="Blues", aspect="auto"), label="activation")
    axes.set_xticks(range(len(columns)), tokens[1 : len(columns) + 1], rotation=90)
    axes.set_yticks(range(len(shown)), [f"{feature}: {favourites(feature)}" for feature in shown])
    axes.set(title=f"Features of {SITE}, each with its top training tokens")
    figure.savefig(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", help="a server of SmolLM2-135M-Instruct with --allow-load; default: start one")
    parser.add_argument("--plot", default="autoencoder.png")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    with Client(arguments.connect) if arguments.connect else Engine(allow_load=True) as client:
        main(client, arguments.connect or client.address, arguments.plot, arguments.steps)

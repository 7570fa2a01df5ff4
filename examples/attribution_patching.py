"""Find the heads with which GPT-2 picks an indirect object, from gradients. Then check them by really patching each.

python examples/attribution_patching.py [--connect ADDRESS] [--plot FILE]
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

from omni import Capture, Client, Engine, Program, Steer

MODEL, NUM_BLOCKS, NUM_HEADS = "openai-community/gpt2", 12, 12
SITES = [f"z.{block}" for block in range(NUM_BLOCKS)]
NAMES = [(" John", " Mary"), (" Tom", " James"), (" Dan", " Sid"), (" Martin", " Amy")]
SENTENCE = "<|endoftext|>When{} and{} went to the shops,{} gave the bag to"


def effects_of_heads(client: Client, giver: str, taker: str) -> tuple[np.ndarray, np.ndarray]:
    """How the right name's lead changes if a head sees the other giver: as gradients predict it, and as it is."""
    clean, corrupted = (SENTENCE.format(giver, taker, name) for name in (giver, taker))
    answer, rival = client.tokenize(taker + giver)

    def lead(sites) -> None:
        sites["metric"] = sites["logits"][:, answer] - sites["logits"][:, rival]

    # Two requests give an estimate for every head.
    metric = Program(lead, positions="last_prompt")
    other = client.generate(corrupted, max_tokens=0, capture=Capture(SITES)).hidden
    own = client.generate(clean, max_tokens=0, program=metric, capture=Capture(SITES, gradient_of="metric"))
    by_column = [((other[site] - own.hidden[site]) * own.gradients[site]).sum(axis=0) for site in SITES]
    estimated = np.reshape(by_column, (NUM_BLOCKS, NUM_HEADS, -1)).sum(axis=2)

    # Real patching takes a request for each.
    positions = own.positions.tolist()
    patches = [
        Steer(site, other[site], positions=positions, mode="replace", heads=[head])
        for site in SITES
        for head in range(NUM_HEADS)
    ]
    asked = {"max_tokens": 0, "program": Program(lead), "capture": Capture("metric", [-1])}
    results = client.map([{"prompt": clean, "steer": patch} for patch in (None, *patches)], **asked)
    unpatched, *patched = (each.hidden["metric"].item() for each in results)
    return estimated, np.reshape(patched, estimated.shape) - unpatched


def main(client: Client, plot: str) -> None:
    estimated, real = np.mean([effects_of_heads(client, *pair) for pair in NAMES], axis=0)
    figure, panels = plt.subplots(1, 3, figsize=(12, 3.9), layout="constrained")
    limit = max(abs(estimated).max(), abs(real).max())
    titles = "Attribution patching: 2 requests a prompt", f"Real patching: {real.size + 2} requests a prompt"
    for axes, effects, title in zip(panels, (estimated, real), titles, strict=False):
        places = zip(*np.unravel_index(np.argsort(-abs(effects), axis=None)[:10], effects.shape), strict=True)
        print(f"{title}\n  " + ", ".join(f"{block}.{head} ({effects[block, head]:+.2f})" for block, head in places))
        image = axes.imshow(effects, cmap="RdBu", vmin=-limit, vmax=limit)
        axes.set(title=title, xlabel="head", ylabel="block", xticks=range(NUM_HEADS), yticks=range(NUM_BLOCKS))
    print(f"Over all {real.size} heads, their correlation is {np.corrcoef(estimated.ravel(), real.ravel())[0, 1]:.3f}.")
    figure.colorbar(image, ax=panels[1], label="change in the right name's lead, in logits")
    panels[2].axline((0, 0), slope=1, color="lightgrey", zorder=0)
    panels[2].scatter(real, estimated, s=14)
    panels[2].set(title="Each head", xlabel="real", ylabel="estimated")
    figure.savefig(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", help=f"a server of {MODEL}; default: start one")
    parser.add_argument("--plot", default="attribution_patching.png")
    arguments = parser.parse_args()
    with Client(arguments.connect) if arguments.connect else Engine(MODEL) as client:
        main(client, arguments.plot)

"""Find GPT-2's name movers by direct logit attribution. The server has the model, and this program needs only numpy.

python examples/name_movers.py [--connect ADDRESS] [--plot FILE]
"""

import argparse
from functools import cache

import matplotlib.pyplot as plt
import numpy as np

from omni import Capture, Client, Engine, Program

MODEL, EPSILON = "openai-community/gpt2", 1e-5
NAMES = [(" John", " Mary"), (" Tom", " James"), (" Dan", " Sid"), (" Martin", " Amy")]
SENTENCES = "When{} and{} went to the shops,{} gave the bag to", "After{} and{} went to the park,{} gave a drink to"


def attribution(client: Client, weights, answer: int, rival: int) -> Program:
    """Its site "heads" has what each head adds to the answer's logit, less the rival's."""
    info, table = client.info(), weights("lm_head.weight")
    direction = (table[answer] - table[rival]) * weights("transformer.ln_f.weight")
    direction -= direction.mean()  # as the final LayerNorm centres whatever it reads

    def attribute(sites) -> None:
        by_block = []
        for block in range(info.num_layers):
            pull = weights(f"transformer.h.{block}.attn.c_proj.weight") @ direction  # of each column of z
            by_block.append((sites[f"z.{block}"] * pull).reshape(-1, info.heads["z.0"], 64).sum(-1))
        sites["heads"] = np.hstack(by_block) / np.sqrt(sites[-1].var(-1, keepdims=True) + EPSILON)
        sites["difference"] = sites["logits"][:, answer] - sites["logits"][:, rival]

    return Program(attribute)


def main(client: Client, plot: str) -> None:
    weights, requests = cache(client.weights), []
    for sentence in SENTENCES:
        for pair in NAMES:
            for giver, taker in pair, pair[::-1]:
                program = attribution(client, weights, *client.tokenize(taker + giver))
                requests.append({"prompt": "<|endoftext|>" + sentence.format(*pair, giver), "program": program})
    results = list(client.map(requests, max_tokens=0, capture=Capture(["heads", "difference"], "last_prompt")))
    heads, difference = (np.mean([each.hidden[site] for each in results], axis=0) for site in ("heads", "difference"))
    heads = heads.reshape(client.info().num_layers, -1)

    print(f"Over {len(results)} prompts, the right name leads by {difference.item():.2f}. Heads add {heads.sum():.2f}.")
    ranked = np.argsort(-heads, axis=None)
    for title, places in ("name movers", ranked[:3]), ("negative name movers", ranked[:-3:-1]):
        found = zip(*np.unravel_index(places, heads.shape), strict=True)
        print(f"{title}: " + ", ".join(f"{block}.{head} ({heads[block, head]:+.2f})" for block, head in found))
    figure, axes = plt.subplots(figsize=(5.5, 4.4), layout="constrained")
    image = axes.imshow(heads, cmap="RdBu", vmin=-abs(heads).max(), vmax=abs(heads).max())
    figure.colorbar(image, label="logit of the right name, less the other's")
    axes.set(xlabel="head", ylabel="block", xticks=range(12), yticks=range(12), title="What each head of GPT-2 adds")
    figure.savefig(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", help=f"a server of {MODEL} with --allow-load; default: start one")
    parser.add_argument("--plot", default="name_movers.png")
    arguments = parser.parse_args()
    with Client(arguments.connect) if arguments.connect else Engine(MODEL, allow_load=True) as client:
        main(client, arguments.plot)

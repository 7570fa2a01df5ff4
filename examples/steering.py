"""Build a steering vector from contrasting prompts, and push a reply each way along it.

python examples/steering.py [--connect ADDRESS]
"""

import argparse

import numpy as np
from reviews import PAIRS

from omni import Capture, Client, Engine, Steer

LAYER = 18
SCALES = (-2.0, 0.0, 2.0)
PROMPT = "I went to the new restaurant last night, and the food was"


def contrast(client: Client) -> np.ndarray:
    """The mean state after praise, less the mean state after blame."""
    prompts = [f"{review} Overall it was" for pair in PAIRS[:12] for review in pair]
    results = client.map(prompts, max_tokens=0, capture=Capture([LAYER], positions="last_prompt"))
    states = np.concatenate([result.hidden[LAYER] for result in results])
    return states[0::2].mean(axis=0) - states[1::2].mean(axis=0)


def main(client: Client) -> None:
    vector = contrast(client)
    good, bad = (client.tokenize(word, add_special_tokens=False)[0] for word in (" delicious", " terrible"))
    # The three share a batch: steering belongs to a request, not to the server.
    requests = [{"prompt": PROMPT, "steer": [Steer(LAYER, vector, scale)]} for scale in SCALES]
    print(f"{PROMPT}...\nscale  log odds of delicious to terrible  reply")
    for scale, result in zip(SCALES, client.map(requests, max_tokens=12, logprob_token_ids=[good, bad]), strict=True):
        print(f"{scale:+5.1f}  {result.logprobs[0][good] - result.logprobs[0][bad]:+33.1f}  {result.text!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", help="a running server of SmolLM2-135M-Instruct; default: start one")
    address = parser.parse_args().connect
    with Client(address) if address else Engine() as client:
        main(client)
